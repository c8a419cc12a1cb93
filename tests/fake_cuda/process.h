#pragma once

#include <cuda.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "tests/fake_cuda/entry.h"
#include "tests/fake_cuda/machine.h"
#include "tests/fake_cuda/queue.h"

// Returns a result other than success to the caller.
#define FAKE_TRY(call)                                                            \
  do {                                                                            \
    if (const CUresult failure = (call); failure != CUDA_SUCCESS) return failure; \
  } while (false)

// A device's primary context, the only kind that the stand-in has.
struct CUctx_st {
  // As the machine numbers it, whatever CUDA_VISIBLE_DEVICES says.
  int device = 0;
  int references = 0;
};

namespace mb::fake_cuda {

using Lock = std::unique_lock<std::mutex>;

// The driver's state in this process.
struct Process {
  // Guards this and all other state of the library. Nothing waits for a queue while holding it.
  std::mutex mutex;
  Machine* machine = JoinedMachine("cu");
  bool initialised = false;
  // The process is a forked child of one that called cuInit.
  std::atomic<bool> forked = false;
  // By ordinal.
  std::vector<CUctx_st> contexts;
};

// An object that is never destroyed, because queues run on while the process exits.
template <typename T>
T& Global() {
  static T* const object = new T;
  return *object;
}

// This thread's contexts; the last is current.
std::vector<CUcontext>& ContextStack();
CUcontext CurrentContext();
// Null if there is no device with this ordinal.
CUcontext PrimaryContext(CUdevice ordinal);

inline Machine& TheMachine() { return *Global<Process>().machine; }

enum class Needs { kNothing, kInit, kContext };

// Whether this thread may make a call that has this need. Takes the lock as held.
CUresult Admit(Needs needs);

// For a call that reaches a device: waits with the lock released while that hangs, and fails if it
// is lost.
CUresult Reach(Lock& lock, int device);

// The frame of every exported call: counts it, applies injected faults, checks what it needs, and
// runs `body`, which may take the held Lock& as its argument in order to wait.
template <typename Body>
CUresult Call(const char* name, Needs needs, Body body) {
  auto& process = Global<Process>();
  if (process.machine == nullptr) return CUDA_ERROR_NO_DEVICE;
  if (process.forked) return CUDA_ERROR_NOT_INITIALIZED;
  // Each call site has its own Body, and so its own id.
  static const int id = process.machine->FunctionId(name);
  FAKE_TRY(static_cast<CUresult>(process.machine->OnCall(id)));
  Lock lock(process.mutex);
  FAKE_TRY(Admit(needs));
  if (needs == Needs::kContext) FAKE_TRY(Reach(lock, CurrentContext()->device));
  if constexpr (std::is_invocable_v<Body, Lock&>) {
    return body(lock);
  } else {
    return body();
  }
}

// A call whose `body` takes the primary context of the device with this ordinal.
template <typename Body>
CUresult DeviceCall(const char* name, CUdevice ordinal, Body body) {
  return Call(name, Needs::kInit, [&]() -> CUresult {
    CUcontext context = PrimaryContext(ordinal);
    return context == nullptr ? CUDA_ERROR_INVALID_DEVICE : body(*context, TheMachine());
  });
}

// Waits with the lock released, and returns the first failure among the marks.
CUresult Await(Lock& lock, const std::vector<Mark>& marks);

}  // namespace mb::fake_cuda
