#include "client/preload/agent/spill/contexts.h"

#include <thread>

#include "client/preload/agent/base/now.h"

namespace mb::preload {

std::vector<CUcontext> Contexts::All() const {
  std::vector<CUcontext> all(created_.begin(), created_.end());
  if (CUcontext primary = cuda_.PrimaryContext(0)) all.insert(all.begin(), primary);
  return all;
}

// Unlike cuCtxSynchronize, an event can be given up on if a kernel never ends.
CUresult Contexts::AwaitWork(Duration patience) const {
  const Instant deadline = Now() + patience;
  for (CUcontext context : All()) {
    const ScopedContext current(cuda_, context);
    CUevent event = nullptr;
    CUresult result = current.result();
    if (result == CUDA_SUCCESS) result = cuda_.EventCreate(&event, CU_EVENT_DISABLE_TIMING);
    if (result != CUDA_SUCCESS) return result;
    result = cuda_.CtxRecordEvent(context, event);
    if (result == CUDA_SUCCESS) {
      while ((result = cuda_.EventQuery(event)) == CUDA_ERROR_NOT_READY && Now() < deadline) {
        std::this_thread::sleep_for(std::chrono::microseconds(20));
      }
    }
    cuda_.EventDestroy(event);
    if (result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

}  // namespace mb::preload
