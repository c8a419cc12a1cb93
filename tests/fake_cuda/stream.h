#pragma once

#include <cuda.h>

#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "common/base/bytes.h"
#include "tests/fake_cuda/queue.h"

// Streams and their captures. Everything here takes the process's lock as held.

// A graph's nodes run one after another, in the order of their capture.
struct CUgraph_st {
  std::vector<mb::fake_cuda::Work> nodes;
  // References to user objects.
  std::vector<std::shared_ptr<void>> objects;
  // What its allocation nodes take. Each is taken to be freed within the graph.
  mb::Bytes memory;
};

namespace mb::fake_cuda {

struct Capture {
  uint64_t id = 0;
  CUstream origin = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  // Null once the capture has ended.
  std::unique_ptr<CUgraph_st> graph;
  bool invalidated = false;
};

// A place in a capture, as the nodes that come before it.
struct CapturePoint {
  // Null outside a capture.
  std::shared_ptr<Capture> capture;
  std::set<size_t> nodes;

  // Spoils the capture, as any illegal call does, and returns `result`.
  CUresult Invalidate(CUresult result) const {
    capture->invalidated = true;
    return result;
  }
};

}  // namespace mb::fake_cuda

struct CUstream_st {
  // Null once it is destroyed. The next stream then gets the same address.
  CUcontext context = nullptr;
  uint64_t id = 0;
  // It orders itself with the legacy stream.
  bool blocking = true;
  bool legacy = false;
  std::shared_ptr<mb::fake_cuda::Queue> queue = std::make_shared<mb::fake_cuda::Queue>();
  mb::fake_cuda::CapturePoint point;
};

namespace mb::fake_cuda {

// The stream behind a handle, which may be a special one; null if there is none.
CUstream FindStream(CUstream handle);
// The same, with the error that the driver gives.
CUresult ResolveStream(CUstream handle, CUstream* stream);
std::vector<CUstream> LiveStreams();

// Queues `work`, or adds it to the graph if the stream is capturing.
CUresult Submit(CUstream handle, Work work);
// The point after everything that new work on the stream would wait for.
Mark EndOf(CUstream stream);
// The ends of all of a context's streams, destroyed ones included.
std::vector<Mark> QueuedWork(CUcontext context);

// For the legacy stream, a capture on a stream that it would wait for; else null.
const CapturePoint* ImplicitCapture(CUstream stream);
// Refuses a use of the legacy stream in that case.
CUresult RefuseImplicitCapture(CUstream stream);
// Refuses a call that may synchronise, if this thread's capture mode forbids it now.
CUresult RefuseUnsafeCall();
CUresult RefuseDuringAnyCapture(CUcontext context);

}  // namespace mb::fake_cuda
