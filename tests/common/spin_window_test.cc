#include "common/os/spin_window.h"

#include <gtest/gtest.h>

namespace mb {
namespace {

using namespace std::chrono_literals;

class SpinWindowTest : public testing::Test, public Clock {
 protected:
  Instant Now() const override { return now_ += step_; }
  uint64_t WallNanos() const override { return 0; }

  void YieldFor(Duration taken) {
    step_ = taken;
    window_.Yield();
    step_ = {};
  }
  bool OpensAfter(Duration pause) {
    now_ += pause;
    window_.Open();
    return window_.active();
  }

  mutable Instant now_{1h};
  Duration step_{};
  SpinWindow window_{20ms, *this};
};

TEST_F(SpinWindowTest, StaysOpenForItsLengthWhileYieldsAreQuick) {
  EXPECT_FALSE(window_.active());
  window_.Open();
  YieldFor(100us);
  EXPECT_TRUE(window_.active());
  now_ += 20ms;
  EXPECT_FALSE(window_.active());
}

TEST_F(SpinWindowTest, ALateYieldShutsItForAWhile) {
  window_.Open();
  YieldFor(3ms);
  EXPECT_FALSE(window_.active());
  EXPECT_FALSE(OpensAfter(200ms));
  EXPECT_TRUE(OpensAfter(100ms));
  YieldFor(1h);  // The process was stopped.
  EXPECT_TRUE(OpensAfter(1s));
}

}  // namespace
}  // namespace mb
