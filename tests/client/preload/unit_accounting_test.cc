// The agent's bookkeeping, without a daemon or a driver.

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "client/preload/agent/accounting/allocation_tables.h"
#include "client/preload/agent/accounting/footprint.h"
#include "client/preload/agent/accounting/reservation_tracker.h"
#include "client/preload/agent/base/timing.h"
#include "tests/support/printers.h"

namespace mb::preload {
namespace {

using std::chrono::milliseconds;

// A tracker, with the daemon's side of it and its clock.
class ReservationTrackerTest : public testing::Test, public DaemonReservation, public Clock {
 protected:
  Instant Now() const override { return now_; }
  uint64_t WallNanos() const override { return 0; }

  GrowResult Grow(Bytes by, Bytes preferred, Duration wait, bool /*driver_refused*/) override {
    ++calls_;
    last_asked_ = by;
    last_wait_ = wait;
    if (meanwhile_) std::exchange(meanwhile_, nullptr)();
    if (held_ + others_ + by > limit_) return {.refusal = RefusalMessage{"no room"}};
    const Bytes granted = std::min(preferred, limit_ - others_ - held_);
    held_ += granted;
    slack_ = granted - by;
    return {granted};
  }
  GrowResult GrowToRestore(Bytes by, Bytes least, Duration wait, bool driver_refused) override {
    return Grow(least, by, wait, driver_refused);
  }
  void Shrink(Bytes by, Bytes slack_left) override {
    ++calls_;
    if (meanwhile_) std::exchange(meanwhile_, nullptr)();
    EXPECT_LE(by + tracker_.state().used, held_);
    held_ -= by;
    slack_ = slack_left;
  }
  std::optional<JobUsage> GetUsage() override { return JobUsage{limit_, held_ - slack_}; }

  bool TryTake(Bytes size, TrackedBytes& tracked) {
    return !tracker_.Take(size, now_ + kWait, tracked);
  }
  TrackedBytes Take(Bytes size) {
    TrackedBytes tracked;
    EXPECT_TRUE(TryTake(size, tracked));
    return tracked;
  }
  // Does what the agent's upkeep thread would do in `span`.
  void Pass(Duration span) {
    const Instant end = now_ + span;
    for (Instant next = tracker_.RunUpkeep(); next <= end; next = tracker_.RunUpkeep()) now_ = next;
    now_ = end;
  }

  static constexpr Duration kWait = std::chrono::minutes(5);
  Instant now_ = Instant() + std::chrono::hours(1);
  Bytes limit_ = GiB(8);
  Bytes others_;
  Bytes held_;
  Bytes slack_;
  Bytes last_asked_;
  Duration last_wait_{};
  int calls_ = 0;
  std::function<void()> meanwhile_;  // Runs during the next call to the daemon.
  WakeEvent wake_;
  ReservationTracker tracker_{*this, *this, wake_};
};

TEST_F(ReservationTrackerTest, ARunOfAllocationsAndFreesTakesFewCalls) {
  TrackedBytes all;
  for (int i = 0; i < 2000; ++i) all.Absorb(Take(MiB(2)));
  EXPECT_LE(calls_, 20);
  EXPECT_GE(held_, MiB(4000));
  calls_ = 0;
  while (!all.size().zero()) {
    all.ShrinkTo(all.size() - MiB(2));
    Pass(std::chrono::microseconds(100));
  }
  EXPECT_LE(calls_, 12);
}

TEST_F(ReservationTrackerTest, ClimbingBackTakesLargerStepsButGoesNoHigherForThem) {
  limit_ = GiB(80);
  Take(GiB(28));
  Pass(AgentTiming::kReturnSlackAfter);
  calls_ = 0;
  TrackedBytes all;
  while (all.size() < GiB(28)) all.Absorb(Take(MiB(128)));
  EXPECT_LE(calls_, 5);
  EXPECT_LE(held_, GiB(28) + ReservationTracker::kLargestStep);
}

TEST_F(ReservationTrackerTest, SlackIsDeclaredSoonAndReturnedWhenIdle) {
  const TrackedBytes kept = Take(MiB(100));
  Take(GiB(2));
  Pass(AgentTiming::kReturnSlackAfter / 2);
  EXPECT_EQ(held_, MiB(100) + ReservationTracker::kLargestStep);
  EXPECT_EQ(slack_, ReservationTracker::kLargestStep);
  Pass(AgentTiming::kReturnSlackAfter);
  EXPECT_EQ(held_, MiB(100));
  EXPECT_EQ(tracker_.RunUpkeep(), kNever);
}

TEST_F(ReservationTrackerTest, UsageLeavesOutSlackThatWasNotYetDeclared) {
  const TrackedBytes kept = Take(MiB(100));
  Take(MiB(300));
  EXPECT_EQ(tracker_.GetUsage().used, MiB(100));
}

TEST_F(ReservationTrackerTest, UnderPressureARunStillTakesStepsAndReturnsTheRestWhenItEnds) {
  tracker_.SetPressure(GiB(1));
  TrackedBytes all;
  for (int i = 0; i < 300; ++i) all.Absorb(Take(MiB(20)));
  EXPECT_LE(calls_, 60);
  EXPECT_GT(held_, all.size());
  Pass(milliseconds(50));
  EXPECT_EQ(held_, all.size());
}

TEST_F(ReservationTrackerTest, UnderPressureWhatIsFreedGoesBackThoughTheRunGoesOn) {
  const TrackedBytes kept = Take(GiB(4));
  TrackedBytes freed = Take(GiB(3));
  tracker_.SetPressure(GiB(2));
  freed = {};
  Take(MiB(2));
  Pass(milliseconds(2));
  EXPECT_EQ(held_, GiB(4));
}

TEST_F(ReservationTrackerTest, UnderPressureNoSlackIsKeptUntilRelief) {
  TrackedBytes tracked = Take(GiB(1));
  Pass(milliseconds(50));
  tracker_.SetPressure(MiB(200));
  EXPECT_EQ(held_, GiB(1));
  EXPECT_EQ(tracker_.state().owed, MiB(200) - ReservationTracker::kSmallestStep);
  tracked.ShrinkTo(MiB(800));
  Pass(milliseconds(2));
  EXPECT_EQ(held_, MiB(800));
  EXPECT_EQ(tracker_.state().owed, Bytes());

  tracker_.SetPressure(Bytes());
  tracked.ShrinkTo(MiB(700));
  Pass(milliseconds(50));
  EXPECT_EQ(held_, MiB(800));
}

TEST_F(ReservationTrackerTest, AWaitingRequestHoldsUpNeitherFreesNorTheirReturn) {
  TrackedBytes first = Take(GiB(1));
  others_ = GiB(6);
  tracker_.ReturnSlack();
  meanwhile_ = [&] {
    EXPECT_EQ(tracker_.state().waiting_since, now_);
    first = {};
    tracker_.SetPressure(GiB(1));
  };
  const TrackedBytes second = Take(GiB(2));
  EXPECT_EQ(last_wait_, kWait);
  EXPECT_EQ(held_, GiB(2));
  EXPECT_EQ(tracker_.state().waiting_since, kNever);
}

TEST_F(ReservationTrackerTest, ARequestKeepsNoSlackWhileItWaitsAndIsSentWhole) {
  const TrackedBytes kept = Take(MiB(100));
  Take(MiB(400));
  meanwhile_ = [&] { meanwhile_ = [&] { EXPECT_EQ(held_, MiB(100)); }; };
  const TrackedBytes second = Take(GiB(1));
  EXPECT_FALSE(meanwhile_);
  EXPECT_EQ(last_asked_, GiB(1));
}

TEST_F(ReservationTrackerTest, ARequestPastTheProcesssOwnLimitIsSentWholeAndDoesNotWait) {
  const TrackedBytes kept = Take(GiB(6));
  TrackedBytes refused;
  EXPECT_FALSE(TryTake(GiB(3), refused));
  EXPECT_EQ(last_asked_, GiB(3));
  EXPECT_EQ(last_wait_, Duration());
  EXPECT_EQ(refused.size(), Bytes());

  limit_ = GiB(9);
  EXPECT_TRUE(TryTake(GiB(3), refused));
  EXPECT_EQ(last_wait_, kWait);
}

TEST_F(ReservationTrackerTest, ARefusalLosesNoSlack) {
  const TrackedBytes kept = Take(GiB(1));
  others_ = GiB(6);
  TrackedBytes refused;
  EXPECT_FALSE(TryTake(GiB(2), refused));
  Pass(AgentTiming::kReturnSlackAfter * 2);
  EXPECT_EQ(held_, GiB(1));
}

TEST_F(ReservationTrackerTest, NothingGoesBackOnceTheProcessExits) {
  TrackedBytes tracked = Take(GiB(1));
  const Bytes before = held_;
  tracker_.Freeze();
  tracked = {};
  tracker_.SetPressure(GiB(1));
  Pass(AgentTiming::kReturnSlackAfter * 2);
  EXPECT_EQ(held_, before);
}

TEST_F(ReservationTrackerTest, AContextsEndDropsOnlyItsOwnBlocks) {
  const int contexts[2] = {};
  BlockTable blocks;
  blocks.Add(1, {&contexts[0], Take(MiB(2))});
  blocks.Add(2, {&contexts[1], Take(MiB(4))});
  blocks.DropAllOf(&contexts[0]);
  EXPECT_EQ(tracker_.state().used, MiB(4));
  EXPECT_FALSE(blocks.Remove(1));
  // The driver can only reuse a name whose memory it has freed.
  blocks.Add(2, {&contexts[1], Take(MiB(8))});
  EXPECT_EQ(tracker_.state().used, MiB(8));
}

TEST(FootprintTest, LargeAllocationsTakeWholePages) {
  EXPECT_EQ(Footprint(Bytes(1)), Bytes(512));
  EXPECT_EQ(Footprint(MiB(1)), MiB(1));
  EXPECT_EQ(Footprint(MiB(1) + Bytes(1)), MiB(2));
  EXPECT_EQ(Footprint(Bytes(SIZE_MAX - 1)), Bytes::Unlimited());
}

TEST(FootprintTest, AMipmapsLevelsShrinkButItsLayersDoNot) {
  CUDA_ARRAY3D_DESCRIPTOR shape{1024, 1024, 16, CU_AD_FORMAT_FLOAT, 4, 0};
  EXPECT_EQ(ArrayFootprint(shape, 1), MiB(256));
  EXPECT_EQ(ArrayFootprint(shape, 2), MiB(256 + 32));
  shape.Flags = CUDA_ARRAY3D_LAYERED;
  EXPECT_EQ(ArrayFootprint(shape, 2), MiB(256 + 64));
  shape.Flags = CUDA_ARRAY3D_SPARSE;
  EXPECT_EQ(ArrayFootprint(shape, 2), Bytes());
}

}  // namespace
}  // namespace mb::preload
