#include "client/connection/adaptive_spin.h"

#include <gtest/gtest.h>

namespace mb::connection {
namespace {

using namespace std::chrono_literals;

// Each look at the answer takes a microsecond.
class AdaptiveSpinTest : public testing::Test, public Clock {
 protected:
  Instant Now() const override { return now_; }
  uint64_t WallNanos() const override { return 0; }

  // Returns how many of the answers came during a spin.
  int Await(int answers, Duration delay) {
    int caught = 0;
    for (int i = 0; i < answers; ++i) {
      const Instant due = now_ + delay;
      caught += spin_.Until(*this, [&] { return (now_ += 1us) >= due; });
    }
    return caught;
  }

  Instant now_{};
  AdaptiveSpin spin_;
};

TEST_F(AdaptiveSpinTest, QuickAnswersAreCaughtDespiteASlowOneNowAndThen) {
  for (int round = 0; round < 100; ++round) {
    EXPECT_EQ(Await(10, 50us), 10);
    EXPECT_EQ(Await(1, 1s), 0);
  }
}

TEST_F(AdaptiveSpinTest, SlowAnswersCostLittleAndQuickOnesEndThePause) {
  EXPECT_EQ(Await(10'000, 1s), 0);
  EXPECT_LT(now_.time_since_epoch(), 10'000 * 1us);
  Await(AdaptiveSpin::kMostSkips, 50us);
  EXPECT_EQ(Await(100, 50us), 100);
}

}  // namespace
}  // namespace mb::connection
