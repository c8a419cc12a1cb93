#pragma once

#include <cuda.h>

#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "client/preload/agent/base/threads.h"

namespace mb::preload {

// The graph captures that are under way, during which no cache may be touched. A capture also ends,
// without a call that says so, with its stream, its context, or the thread whose stream it is.
// Threads: any. Ownership: never destroyed, since a thread's end may call it.
class CaptureTracker {
 public:
  // Keeps the section closed for as long as it exists.
  struct Capture {
    Capture(ClosableSection& section, CUcontext in) : closed(section), context(in) {
      closed.Close();
    }
    Capture(const Capture&) = delete;
    Capture& operator=(const Capture&) = delete;
    ~Capture() { closed.Open(); }

    ClosableSection& closed;
    CUcontext context;
  };
  using Removed = std::unique_ptr<Capture>;

  // `cache_access` is closed while there is any capture.
  explicit CaptureTracker(ClosableSection& cache_access) : cache_access_(cache_access) {}

  void OnBegun(CUstream stream, CUcontext context);
  // These do nothing for a stream on which no capture began.
  void OnEnded(CUstream stream) { Remove(stream); }
  Removed Remove(CUstream stream);
  void OnContextEnded(CUcontext context);

 private:
  // CU_STREAM_PER_THREAD names another stream on each thread.
  using Key = std::pair<CUstream, std::thread::id>;
  static Key KeyOf(CUstream stream);

  ClosableSection& cache_access_;
  std::mutex mutex_;
  std::map<Key, std::unique_ptr<Capture>> captures_;
};

}  // namespace mb::preload
