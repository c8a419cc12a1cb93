#pragma once

#include <cstdint>
#include <optional>

#include "client/preload/agent/base/timing.h"
#include "common/base/bytes.h"
#include "common/base/clock.h"

// Detects that a program has stopped using a memory cache, such as PyTorch's, so that the cache can
// be emptied for other processes.
namespace mb::preload {

// One reading of a cache's counters on one device.
struct CacheCounters {
  Bytes used;             // By the program.
  Bytes reserved;         // Taken from the driver, used or not.
  uint64_t activity = 0;  // Changes when the program allocates or frees.

  Bytes cached() const { return reserved - used; }
  bool operator==(const CacheCounters&) const = default;
};

// Decides, from a series of readings while the daemon wants memory, when a cache is worth emptying.
// Emptying it in the middle of a burst of work only makes the program allocate again. But each
// moment that it stays full after the burst keeps another process waiting.
// Threads: one.
class IdleDetector {
 public:
  enum class Verdict { kKeep, kUndecided, kEmpty };

  // Takes the next reading. kUndecided means that the program seems to rest, but has not for long
  // enough yet.
  Verdict Judge(const CacheCounters& reading, bool device_busy, Instant now);

  // Whether emptying would free nothing.
  bool HasNothingToFree(const CacheCounters& reading) const {
    return reading.cached() < kSegmentUnit || reading == emptied_;
  }

  // The program was seen at work, without a reading.
  void OnBusy() { quiet_since_ = kNever; }
  void OnEmptied(const CacheCounters& after, Instant now);

 private:
  // Whether a quarter of the cache has stayed unused for AgentTiming::kUnusedCacheTime.
  bool LeftUnused(const CacheCounters& reading, Instant now);

  CacheCounters last_;
  Instant last_at_;
  Instant quiet_since_ = kNever;
  Duration required_rest_ = AgentTiming::kRestAfterBurst;

  // What the last emptying left cannot be freed, until the program changes something.
  std::optional<CacheCounters> emptied_;
  Instant emptied_at_;
  bool awaiting_regrowth_ = false;

  Instant window_start_;
  Bytes window_high_;
};

}  // namespace mb::preload
