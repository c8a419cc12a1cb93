#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "common/base/bytes.h"
#include "tests/fake_cuda/hardware.h"
#include "tests/support/child.h"
#include "tests/support/temp_dir.h"

namespace mb::fake_cuda {
class Machine;
}

namespace mb::test {

// A pretend machine with GPUs, which processes see through the stand-in libcuda.so.1 and NVML of
// tests/fake_cuda. Its memory is sparse: only the pages that a test touches cost anything.
//
// Functions are named without their version: "cuMemAlloc", "nvmlDeviceGetMemoryInfo". A process
// can also be given faults from its start, as FUNCTION:NTH:RESULT[:TIMES] separated by commas:
// MEMBROKER_FAKE_CUDA_FAIL=cuMemAlloc:3:2. A RESULT of -1 stalls. For faults, "cu*" and "nvml*"
// stand for all of a library's functions together.
//
// Threads: any.
class FakeCuda {
 public:
  static constexpr uint64_t kForever = UINT64_MAX;

  // `context` is what each process's context takes on a device.
  explicit FakeCuda(const std::vector<Bytes>& devices, Bytes context = {});
  ~FakeCuda();

  // The machine that this process itself uses, with four devices of 8 GiB. Call it before anything
  // loads the driver. Like a real driver it lasts as long as the process, and children inherit it.
  static FakeCuda& ForThisProcess();

  // What a child needs to use this machine.
  Environment environment() const;

  // Makes a device another kind of GPU. Only its compute mode may change under a running process.
  void SetHardware(int device, const fake_cuda::Hardware& hardware);
  bool IsMpsClient(pid_t pid, int device) const;

  static std::string Uuid(int device);
  // In use on a device, by all processes.
  Bytes Used(int device) const;
  // Allocations that exist, on all devices.
  size_t Allocations() const;

  // Makes the `nth` call from now (1 is the next) of `function` in the process `pid`, and the
  // `times` - 1 calls after it, return `result` and do nothing.
  void Fail(pid_t pid, const std::string& function, int result, uint64_t nth = 1,
            uint64_t times = 1);
  // Makes calls of `function` in the process `pid` block, as in a slow driver, until ClearFaults.
  // A call that is blocked tries again each millisecond. `skip` and `times` count those tries too.
  void Stall(pid_t pid, const std::string& function, uint64_t skip = 0, uint64_t times = kForever);
  // In every process, the calls that reach the device fail as on one that has fallen off the bus,
  // or block, until ClearFaults.
  void LoseDevice(int device);
  void HangDevice(int device);
  void ClearFaults();

  // The function that Fail has lately made fail in the process, if any, which is then forgotten.
  std::string TakeFailed(pid_t pid);

  // How often the process has called `function`, or any function if that is empty. Failed and
  // stalled calls count, and the figure outlives the process.
  uint64_t Calls(pid_t pid, const std::string& function = "") const;

  // Queues work that faults on a stream of this process. From then on the stream runs nothing, and
  // it and the events recorded on it report `result`. Other streams go on.
  static void FaultStream(CUstream stream, CUresult result = CUDA_ERROR_ILLEGAL_ADDRESS);

 private:
  TempDir folder_;
  std::unique_ptr<fake_cuda::Machine> machine_;
};

}  // namespace mb::test
