#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <stdexcept>
#include <string>

#include "absl/status/statusor.h"
#include "client/cli/pattern/pattern.h"
#include "common/base/bytes.h"
#include "common/cuda/driver.h"

// The driver calls that only tests make, in the form of MB_DRIVER_CALLS.
// clang-format off
#define MB_TEST_DRIVER_CALLS(X)                                                                    \
  X(CtxSetCurrent, "cuCtxSetCurrent", (CUcontext))                                                 \
  X(StreamCreate, "cuStreamCreate", (CUstream*, unsigned))                                         \
  X(StreamDestroy, "cuStreamDestroy_v2", (CUstream))                                               \
  X(LaunchHostFunc, "cuLaunchHostFunc", (CUstream, CUhostFn, void*))                               \
  X(MemsetD32Async, "cuMemsetD32Async", (CUdeviceptr, unsigned, size_t, CUstream))                 \
  X(StreamBeginCapture, "cuStreamBeginCapture_v2", (CUstream, CUstreamCaptureMode))                \
  X(StreamEndCapture, "cuStreamEndCapture", (CUstream, CUgraph*))                                  \
  X(GraphInstantiate, "cuGraphInstantiateWithFlags", (CUgraphExec*, CUgraph, unsigned long long))  \
  X(GraphLaunch, "cuGraphLaunch", (CUgraphExec, CUstream))                                         \
  X(GraphExecDestroy, "cuGraphExecDestroy", (CUgraphExec))                                         \
  X(GraphDestroy, "cuGraphDestroy", (CUgraph))
// clang-format on

// GPU work for tests and benchmarks, on the real driver or the stand-in, whichever the process
// loads. A driver error throws.
namespace mb::test {

struct TestDriver : Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments form a declaration.
#define MB_DRIVER_MEMBER(member, symbol, parameters) CUresult(*member) parameters = nullptr;
  MB_TEST_DRIVER_CALLS(MB_DRIVER_MEMBER)
#undef MB_DRIVER_MEMBER
};

inline CUdeviceptr DeviceAddress(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

// Device 0 of this process, with the pattern's kernels loaded.
// Threads: any, but one Mismatches() at a time.
class Gpu {
 public:
  // Also makes the device's primary context current on this thread.
  static const Gpu& Get();
  // Why this process has no real GPU; empty if it has one. The stand-in is not one.
  static std::string WhyNotReal();

  const TestDriver& driver() const { return driver_; }
  CUcontext context() const { return context_; }
  const cli::PatternKernels& kernels() const { return *kernels_; }
  std::string uuid() const;
  Bytes total() const;
  // Throws unless `result` is success.
  void Check(CUresult result, const char* call = "a driver call") const;

  // These two only queue a kernel. SpinFill keeps writing until `span` has passed.
  void Fill(void* memory, Bytes size, uint32_t seed, CUstream stream = nullptr) const;
  void SpinFill(void* memory, Bytes size, uint32_t seed, Duration span,
                CUstream stream = nullptr) const;
  // Waits for `stream`, and returns how many words differ from the pattern.
  uint64_t Mismatches(const void* memory, Bytes size, uint32_t seed,
                      CUstream stream = nullptr) const;
  bool IsZero(const void* memory, Bytes size) const;

 private:
  Gpu();

  TestDriver driver_;
  CUcontext context_ = nullptr;
  absl::StatusOr<cli::PatternKernels> kernels_;
};

// Owns a stream of Gpu::Get()'s context.
class GpuStream {
 public:
  explicit GpuStream(unsigned flags = CU_STREAM_NON_BLOCKING);
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;
  ~GpuStream();

  CUstream get() const { return stream_; }
  void Synchronize() const;

 private:
  CUstream stream_ = nullptr;
};

// Holds back a stream's later work until Release() or the end of the scope. The real driver runs
// host functions one at a time, so release blocks in the order in which they were made.
class StreamBlock {
 public:
  explicit StreamBlock(CUstream stream);
  void Release() { hold_.reset(); }

 private:
  std::unique_ptr<std::promise<void>> hold_ = std::make_unique<std::promise<void>>();
};

// Captures a stream's work from construction until End(), and then owns the graph.
class GpuGraph {
 public:
  explicit GpuGraph(CUstream stream, CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL);
  GpuGraph(const GpuGraph&) = delete;
  GpuGraph& operator=(const GpuGraph&) = delete;
  ~GpuGraph();

  // Ends the capture, shows the graph to `captured`, and instantiates it.
  void End(const std::function<void(CUgraph)>& captured = nullptr);
  void Launch(CUstream stream) const;

 private:
  CUstream stream_;
  bool capturing_ = true;
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

}  // namespace mb::test
