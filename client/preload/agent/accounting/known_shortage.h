#pragma once

#include <mutex>

#include "common/base/bytes.h"
#include "common/base/clock.h"

namespace mb::preload {

// A shortage on one device that a request has already waited for in vain. Frameworks repeat a
// refused request, and a search for the batch size tries many, so the later ones must not each wait
// again.
//
// The *ceiling* is the most that the process could hold now: what it has, and what is free. Its own
// allocations and frees do not move that, so the shortage lasts until the ceiling rises.
// Threads: any.
class KnownShortage {
 public:
  // It is forgotten when nothing has been refused for `lifetime`.
  explicit KnownShortage(Duration lifetime) : lifetime_(lifetime) {}

  // A request for `size` was refused when it had no time left.
  void OnTimedOut(Bytes size, Bytes ceiling, Instant now);
  // False if Covers is certain to be, so that the ceiling need not be found.
  bool Exists(Instant now) const;
  // Whether a request for `size`, by a process that uses `used`, would wait for the same shortage.
  bool Covers(Bytes size, Bytes used, Bytes ceiling, Instant now);

 private:
  const Duration lifetime_;
  mutable std::mutex mutex_;
  Instant refused_at_;
  Instant ends_;
  Bytes refused_size_;
  Bytes ceiling_;
};

}  // namespace mb::preload
