// Scaling the core's timers.

#include <gtest/gtest.h>

#include <array>
#include <bit>

#include "daemon/core/api/settings.h"

namespace mb::core {
namespace {

// Sees the fields without naming them, so a new one is covered at once.
using AllTimers = std::array<Duration::rep, sizeof(Timing) / sizeof(Duration)>;

TEST(TimingTest, ScaledMultipliesEveryField) {
  const auto before = std::bit_cast<AllTimers>(Timing());
  const auto after = std::bit_cast<AllTimers>(Timing().Scaled(2.5));
  for (size_t field = 0; field < before.size(); ++field) {
    EXPECT_GT(before[field], 0) << "field " << field;
    EXPECT_EQ(after[field], before[field] * 5 / 2) << "Timing::Scaled leaves out field " << field;
  }
}

TEST(TimingTest, AnUnlimitedTimerStaysUnlimited) {
  const Timing timing{.stall = Duration::max()};
  EXPECT_EQ(timing.Scaled(1).stall, Duration::max());
  EXPECT_EQ(timing.Scaled(4).stall, Duration::max());
}

}  // namespace
}  // namespace mb::core
