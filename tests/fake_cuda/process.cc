#include "tests/fake_cuda/process.h"

#include "tests/fake_cuda/pool.h"

namespace mb::fake_cuda {

std::vector<CUcontext>& ContextStack() {
  // Threads still call the driver from the destructors of statics, after their thread-local
  // objects have gone, so the stacks belong to the process.
  static auto* const stacks = new std::deque<std::vector<CUcontext>>;
  thread_local std::vector<CUcontext>* const stack = &stacks->emplace_back();
  return *stack;
}

CUcontext CurrentContext() { return ContextStack().empty() ? nullptr : ContextStack().back(); }

CUcontext PrimaryContext(CUdevice ordinal) {
  auto& contexts = Global<Process>().contexts;
  return ordinal < 0 || ordinal >= std::ssize(contexts) ? nullptr : &contexts[ordinal];
}

CUresult Admit(Needs needs) {
  // Host functions and the destructors of user objects must not call the driver.
  if (Queue::IsQueueThread()) return CUDA_ERROR_NOT_PERMITTED;
  if (needs == Needs::kNothing) return CUDA_SUCCESS;
  if (!Global<Process>().initialised) return CUDA_ERROR_NOT_INITIALIZED;
  if (needs == Needs::kInit) return CUDA_SUCCESS;
  if (CurrentContext() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return CurrentContext()->references > 0 ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult Reach(Lock& lock, int device) {
  if (TheMachine().StateOf(device) == DeviceState::kWorking) return CUDA_SUCCESS;
  lock.unlock();
  const bool reached = TheMachine().Reach(device);
  lock.lock();
  return reached ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

CUresult Await(Lock& lock, const std::vector<Mark>& marks) {
  CUresult result = CUDA_SUCCESS;
  lock.unlock();
  for (const Mark& mark : marks) {
    if (const CUresult state = mark.get(); result == CUDA_SUCCESS) result = state;
  }
  lock.lock();
  SettlePools();
  return result;
}

}  // namespace mb::fake_cuda
