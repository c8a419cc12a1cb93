// Events, and streams that wait for them.

#include <map>

#include "tests/fake_cuda/process.h"
#include "tests/fake_cuda/stream.h"

struct CUevent_st {
  CUcontext context = nullptr;
  mb::fake_cuda::Mark mark = mb::fake_cuda::Reached();
  // Set instead of `mark` if it was last recorded in a capture.
  mb::fake_cuda::CapturePoint point;
};

namespace mb::fake_cuda {
namespace {

using Events = std::map<CUevent, std::unique_ptr<CUevent_st>>;

CUresult CheckEvent(CUevent event) {
  return Global<Events>().contains(event) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult CheckReadable(CUevent event) {
  FAKE_TRY(CheckEvent(event));
  if (event->point.capture) return event->point.Invalidate(CUDA_ERROR_CAPTURED_EVENT);
  return RefuseUnsafeCall();
}

// A stream that waits for a captured event becomes part of that capture.
CUresult JoinCapture(CUstream stream, const CapturePoint& point) {
  if (!point.capture->graph) return CUDA_ERROR_INVALID_VALUE;
  if (stream->legacy) return point.Invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (stream->point.capture && stream->point.capture != point.capture) {
    return stream->point.Invalidate(CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  stream->point.capture = point.capture;
  stream->point.nodes.insert(point.nodes.begin(), point.nodes.end());
  return CUDA_SUCCESS;
}

}  // namespace

FAKE_EXPORT CUresult cuEventCreate(CUevent* created, unsigned /*flags*/) {
  return Call(__func__, Needs::kContext, [&] {
    auto event = std::make_unique<CUevent_st>();
    event->context = CurrentContext();
    *created = event.get();
    Global<Events>().emplace(*created, std::move(event));
    return CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuEventDestroy_v2(CUevent event) {
  return Call(__func__, Needs::kInit, [&] {
    return Global<Events>().erase(event) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
  });
}

FAKE_EXPORT CUresult cuEventRecord(CUevent event, CUstream handle) {
  return Call(__func__, Needs::kInit, [&] {
    CUstream stream = nullptr;
    FAKE_TRY(CheckEvent(event));
    FAKE_TRY(ResolveStream(handle, &stream));
    if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
    FAKE_TRY(RefuseImplicitCapture(stream));
    const CapturePoint& point = stream->point;
    if (point.capture && point.capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    event->point = point;
    if (!point.capture) event->mark = EndOf(stream);
    return CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return Call(__func__, Needs::kInit, [&] {
    FAKE_TRY(CheckEvent(event));
    FAKE_TRY(RefuseDuringAnyCapture(context));
    std::vector<Mark> work = QueuedWork(context);
    std::erase_if(work, IsReady);
    event->point = {};
    event->mark = Reached();
    if (work.empty()) return CUDA_SUCCESS;
    const auto queue = std::make_shared<Queue>();
    queue->Push([] { return CUDA_SUCCESS; }, std::move(work));
    event->mark = queue->Tail();
    return CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuEventQuery(CUevent event) {
  return Call(__func__, Needs::kInit, [&] {
    FAKE_TRY(CheckReadable(event));
    return IsReady(event->mark) ? event->mark.get() : CUDA_ERROR_NOT_READY;
  });
}

FAKE_EXPORT CUresult cuEventSynchronize(CUevent event) {
  return Call(__func__, Needs::kInit, [&](Lock& lock) {
    FAKE_TRY(CheckReadable(event));
    return Await(lock, {event->mark});
  });
}

FAKE_EXPORT CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  return Call(__func__, Needs::kInit, [&] {
    CUstream stream = nullptr;
    FAKE_TRY(CheckEvent(event));
    FAKE_TRY(ResolveStream(handle, &stream));
    if (event->point.capture) return JoinCapture(stream, event->point);
    if (stream->point.capture && (flags & CU_EVENT_WAIT_EXTERNAL) == 0) {
      return stream->point.Invalidate(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
    return Submit(stream, [mark = event->mark] { return mark.get(); });
  });
}

}  // namespace mb::fake_cuda
