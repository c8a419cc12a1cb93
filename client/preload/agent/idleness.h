#pragma once

#include <cstdint>
#include <optional>

#include "common/base/bytes.h"
#include "common/base/clock.h"

namespace mb::preload {

// A cache's own counters.
struct Reading {
  Bytes used;
  Bytes reserved;
  uint64_t activity = 0;  // Changes when the program allocates or frees.

  Bytes cached() const { return reserved - used; }
  bool operator==(const Reading&) const = default;
};

// Judges, from a series of readings under pressure, when a cache is worth emptying. Emptying one in
// mid-burst only makes the program allocate again; each moment after its burst keeps a waiter
// waiting. Threads: one.
class Idleness {
 public:
  enum class Verdict { kKeep, kUndecided, kEmpty };

  // A burst is over once the program is still for this long with most of its memory cached.
  static constexpr Duration kAfterBurst = std::chrono::milliseconds(2);
  // Any cache goes once the program is still for this long.
  static constexpr Duration kLongPause = std::chrono::milliseconds(100);
  // A program that never rests loses a cache which it has left unused for this long.
  static constexpr Duration kUnused = std::chrono::seconds(1);

  Verdict Judge(const Reading& reading, bool device_busy, Instant now);

  // Whether emptying would free nothing.
  bool IsBarren(const Reading& reading) const {
    return reading.cached() < kSegmentUnit || reading == emptied_;
  }

  // The program was seen at work, without a reading.
  void OnBusy() { still_since_ = kNever; }
  void OnEmptied(const Reading& after, Instant now);

 private:
  bool LeftUnused(const Reading& reading, Instant now);

  Reading last_;
  Instant last_at_;
  Instant still_since_ = kNever;
  Duration patience_ = kAfterBurst;

  // What the last emptying left cannot be freed, until the program changes something.
  std::optional<Reading> emptied_;
  Instant emptied_at_;
  bool awaiting_regrowth_ = false;

  Instant window_start_;
  Bytes window_high_;
};

}  // namespace mb::preload
