// Stream capture, and the calls that it forbids.

#include <utility>

#include "tests/fake_cuda/process.h"
#include "tests/fake_cuda/stream.h"

namespace mb::fake_cuda {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Invalidates the capture of every capturing stream that `forbids` the call.
template <typename Predicate>
CUresult RefuseIf(Predicate forbids) {
  CUresult result = CUDA_SUCCESS;
  for (CUstream stream : LiveStreams()) {
    if (stream->point.capture && forbids(*stream)) {
      result = stream->point.Invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
  }
  return result;
}

CUresult Describe(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph) {
  CUstream stream = nullptr;
  FAKE_TRY(ResolveStream(handle, &stream));
  if (ImplicitCapture(stream) != nullptr) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  const Capture* capture = stream->point.capture.get();
  if (capture == nullptr) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
  } else if (capture->invalidated) {
    *status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  } else {
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id != nullptr) *id = capture->id;
    if (graph != nullptr) *graph = capture->graph.get();
  }
  return CUDA_SUCCESS;
}

}  // namespace

CUresult RefuseImplicitCapture(CUstream stream) {
  const CapturePoint* point = ImplicitCapture(stream);
  return point == nullptr ? CUDA_SUCCESS : point->Invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
}

CUresult RefuseUnsafeCall() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  return RefuseIf([](const CUstream_st& stream) {
    const Capture& capture = *stream.point.capture;
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

CUresult RefuseDuringAnyCapture(CUcontext context) {
  return RefuseIf([&](const CUstream_st& stream) { return stream.context == context; });
}

FAKE_EXPORT CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Call(__func__, Needs::kInit, [&] {
    std::swap(*mode, thread_mode);
    return CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  return Call(__func__, Needs::kInit, [&] {
    static uint64_t last_id = 0;
    CUstream stream = nullptr;
    FAKE_TRY(ResolveStream(handle, &stream));
    if (stream->legacy) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->point.capture) return CUDA_ERROR_ILLEGAL_STATE;
    stream->point.capture = std::make_shared<Capture>(Capture{
        ++last_id, stream, mode, std::this_thread::get_id(), std::make_unique<CUgraph_st>()});
    return CUDA_SUCCESS;
  });
}

// It makes a new graph all the same.
FAKE_EXPORT CUresult cuStreamBeginRecaptureToGraph(CUstream handle, CUstreamCaptureMode mode,
                                                   CUgraph /*graph*/, void* /*callback*/,
                                                   void* /*user*/) {
  return cuStreamBeginCapture_v2(handle, mode);
}

FAKE_EXPORT CUresult cuStreamEndCapture(CUstream handle, CUgraph* captured) {
  return Call(__func__, Needs::kInit, [&] {
    *captured = nullptr;
    CUstream stream = nullptr;
    FAKE_TRY(ResolveStream(handle, &stream));
    const CapturePoint end = stream->point;
    if (!end.capture) return CUDA_ERROR_ILLEGAL_STATE;
    if (end.capture->origin != stream) return end.Invalidate(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    for (CUstream other : LiveStreams()) {
      if (other->point.capture == end.capture) other->point = {};
    }
    std::unique_ptr<CUgraph_st> graph = std::move(end.capture->graph);
    if (end.capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        end.capture->thread != std::this_thread::get_id()) {
      return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    }
    if (end.capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    if (end.nodes.size() != graph->nodes.size()) return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    *captured = graph.release();
    return CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return Call(__func__, Needs::kInit, [&] { return Describe(stream, status, nullptr, nullptr); });
}

FAKE_EXPORT CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                               cuuint64_t* id, CUgraph* graph,
                                               const CUgraphNode** dependencies, size_t* count) {
  return Call(__func__, Needs::kInit, [&] {
    if (dependencies != nullptr || count != nullptr) return CUDA_ERROR_NOT_SUPPORTED;
    return Describe(stream, status, id, graph);
  });
}

}  // namespace mb::fake_cuda
