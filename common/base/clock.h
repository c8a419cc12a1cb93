#pragma once

#include <chrono>
#include <cstdint>
#include <string>

// The types for monotonic time, and a Clock that tests can replace.
namespace mb {

using Duration = std::chrono::nanoseconds;
using Instant = std::chrono::steady_clock::time_point;

inline constexpr Instant kNever = Instant::max();

// `start + span`, or kNever if that overflows.
constexpr Instant After(Instant start, Duration span) {
  return span >= kNever - start ? kNever : start + span;
}

// The source of time for code that tests must be able to drive.
class Clock {
 public:
  virtual ~Clock() = default;
  virtual Instant Now() const = 0;
  // Nanoseconds since the Unix epoch. It may jump, so it only labels records.
  virtual uint64_t WallNanos() const = 0;
};

const Clock& SystemClock();

// "250 ms", "1.5 s", "5m 10s", "2h 5m".
std::string FormatDuration(Duration span);

}  // namespace mb
