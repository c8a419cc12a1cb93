#include "client/preload/agent/caches/idle_detector.h"

#include <algorithm>
#include <utility>

#include "client/preload/agent/base/timing.h"

namespace mb::preload {
namespace {

// Readings further apart than this belong to different shortages.
constexpr Duration kLongestReadingGap = std::chrono::milliseconds(200);

}  // namespace

IdleDetector::Verdict IdleDetector::Judge(const CacheCounters& reading, bool device_busy,
                                          Instant now) {
  const bool changed = reading != std::exchange(last_, reading);
  const bool watched = now - std::exchange(last_at_, now) < kLongestReadingGap;
  if (!watched) {
    window_start_ = now;
    window_high_ = Bytes();
  }
  if (awaiting_regrowth_ &&
      (reading.reserved > emptied_->reserved || now - emptied_at_ > AgentTiming::kQuickRefill)) {
    awaiting_regrowth_ = false;
    required_rest_ = now - emptied_at_ > AgentTiming::kQuickRefill
                         ? AgentTiming::kRestAfterBurst
                         : std::min(required_rest_ * 4, AgentTiming::kLongRest);
  }

  const bool was_quiet = quiet_since_ != kNever;
  if (changed || !was_quiet) quiet_since_ = now;
  if (device_busy) quiet_since_ = kNever;

  const bool unused = LeftUnused(reading, now);
  if (HasNothingToFree(reading)) return Verdict::kKeep;
  if (unused) return Verdict::kEmpty;
  if (device_busy || (changed && watched && was_quiet)) return Verdict::kKeep;

  const bool burst_over = reading.cached() * 2 >= reading.reserved;
  const bool rested = now - quiet_since_ >= (burst_over ? required_rest_ : AgentTiming::kLongRest);
  return rested ? Verdict::kEmpty : Verdict::kUndecided;
}

bool IdleDetector::LeftUnused(const CacheCounters& reading, Instant now) {
  window_high_ = std::max(window_high_, reading.used);
  if (now - window_start_ < AgentTiming::kUnusedCacheTime) return false;
  window_start_ = now;
  const Bytes stuck = emptied_ ? emptied_->cached() : Bytes();
  return (reading.reserved - std::exchange(window_high_, Bytes()) - stuck) * 4 >= reading.reserved;
}

void IdleDetector::OnEmptied(const CacheCounters& after, Instant now) {
  emptied_ = last_ = after;
  emptied_at_ = window_start_ = now;
  window_high_ = Bytes();
  awaiting_regrowth_ = true;
}

}  // namespace mb::preload
