// Safe admission of jobs and clients that declare peaks.

#include "tests/daemon/core/broker_fixture.h"

namespace mb::core {
namespace {

using namespace std::chrono_literals;
using PeakTest = BrokerTest;

AttachRequest WithPeak(Bytes peak, const std::string& domain = "default") {
  return {.domain = domain, .peak = SizeSpec(peak)};
}

TEST_F(PeakTest, AJobCanTakeItsWholePeakAtOnce) {
  Take(Join({.job = JobSpec{.peak = SizeSpec(MiB(1001))}}), MiB(1001));
}

TEST_F(PeakTest, ABurstThatCannotFinishDoesNotPassTheQueue) {
  const Caller burster = Join(WithPeak(GiB(8)));
  Take(burster, GiB(2));
  Advance(1s);
  StartDraining("default", GiB(4), Join("default"), GiB(3));
  EXPECT_EQ(State(Ask(burster, GiB(2))), "queued");
}

TEST_F(PeakTest, ABurstWaitsUntilItCouldFinishAndOneInMidBurstPassesTheQueue) {
  const Caller first = Join(WithPeak(GiB(6)));
  Take(first, GiB(3));
  const CallId second = Ask(Join(WithPeak(GiB(6))), GiB(3), 1h);
  const CallId large = Ask(Join("default"), GiB(7), 1h);
  Advance(5s);
  EXPECT_EQ(State(second), "waiting");
  Take(first, GiB(3));
  Die(first);
  EXPECT_EQ(State(second), "granted");
  EXPECT_EQ(State(large), "waiting");
}

TEST_F(PeakTest, APeakNeverFailsARequestThatFits) {
  for (const auto& [wait, granted_after] : {std::pair(0s, 0s), {3s, 3s}, {3600s, 10s}}) {
    Start({GiB(73)});
    Take(Join(WithPeak(GiB(60))), GiB(20));
    const Caller other = Join(WithPeak(GiB(60)));
    const CallId call = Ask(other, GiB(30), wait);
    if (wait > 0s) {
      Advance(granted_after - 1ms);
      EXPECT_EQ(State(call), "waiting");
      Advance(1ms);
    }
    EXPECT_EQ(State(call), "granted");
    Take(other, GiB(10));
  }
}

TEST_F(PeakTest, APeakThatIsOutOfReachHoldsNobodyUp) {
  Take(Join("default"), GiB(4));
  Take(Join(WithPeak(GiB(6))), GiB(1));
  Take(Join("default"), GiB(1));
}

TEST_F(PeakTest, APeakThatIsNotBeingClimbedHoldsUpNoRequestWithoutOne) {
  Take(Join(WithPeak(GiB(7))), GiB(1));
  const CallId call = Ask(Join("default"), GiB(2), 1h);
  Advance(999ms);
  EXPECT_EQ(State(call), "waiting");
  Advance(1ms);
  EXPECT_EQ(State(call), "granted");
}

TEST_F(PeakTest, LaterJobsWaitAtTheirStartUntilEveryPeakIsWithinReach) {
  std::vector<Caller> jobs;
  std::vector<CallId> starts;
  for (int index = 0; index < 7; ++index) {
    jobs.push_back(Join(
        {.job = JobSpec{.min = SizeSpec(GiB(1)), .peak = SizeSpec(GiB(4)), .bind_on_use = true}}));
    starts.push_back(
        Ask(jobs.back(), {.kind = ChargeKind::kReservation, .wait = 1h, .bind_only = true}));
  }
  for (size_t index = 0; index < jobs.size(); ++index) {
    Advance(1min);
    EXPECT_EQ(State(starts[index]), "granted");
    EXPECT_EQ(Device().waiters_size(), std::max(2 - static_cast<int>(index), 0));
    Take(jobs[index], GiB(4));
    Die(jobs[index]);
  }
}

TEST_F(PeakTest, BurstsWhosePeaksAreOutOfReachDoNotTakeTurns) {
  Take(Join("default"), GiB(3));
  const Caller other = Join(WithPeak(GiB(6)));
  Take(Join(WithPeak(GiB(6))), GiB(2));
  ASSERT_EQ(State(Ask(other, GiB(1))), "granted");
  Advance(1s);
  EXPECT_EQ(State(Ask(other, MiB(512), 1h)), "granted");
}

TEST_F(PeakTest, WhenANewContextPutsEveryPeakJustOutOfReachTheNearestKeepsItsRoom) {
  const Caller nearest = Join(WithPeak(GiB(6)));
  const Caller other = Join(WithPeak(GiB(6)));
  Take(other, GiB(2));
  Advance(1s);
  Take(nearest, GiB(4));
  Advance(1s);
  broker().OnSample(0, DeviceSample{MiB(512)}, false);

  const CallId held_back = Ask(other, GiB(1), 1h);
  Advance(2s);
  EXPECT_EQ(State(held_back), "waiting");
  EXPECT_EQ(State(Ask(nearest, MiB(1536), 1h)), "granted");
  Die(nearest);
  EXPECT_EQ(State(held_back), "granted");
}

// Two bursts fit at once, with 2 GiB to spare.
class ClimbTest : public BrokerTest {
 protected:
  ClimbTest() {
    for (const Caller client : climbers_) Take(client, GiB(1));
  }
  const std::vector<Caller> climbers_{Join(WithPeak(GiB(3))), Join(WithPeak(GiB(3)))};
};

TEST_F(ClimbTest, ABurstLeavesTheRestOfTheirPeaksToNearerOnesUntilTheyPause) {
  EXPECT_EQ(State(Ask(Join(WithPeak(GiB(5))), GiB(2), 1h)), "granted");
  const CallId fourth = Ask(Join(WithPeak(GiB(5))), MiB(2), 1h);
  Advance(49ms);
  EXPECT_EQ(State(fourth), "waiting");
  Advance(1ms);
  EXPECT_EQ(State(fourth), "granted");
}

TEST_F(ClimbTest, ARequestYieldsForASecondAtMost) {
  const CallId call = Ask(Join(WithPeak(GiB(4))), GiB(3), 1h);
  for (int step = 0; step < 25; ++step) {
    EXPECT_EQ(State(call), "waiting");
    for (const Caller client : climbers_) Take(client, MiB(2));
    Advance(40ms);
  }
  EXPECT_EQ(State(call), "granted");
}

TEST_F(ClimbTest, NoRequestYieldsWithoutAPeakOrAWaitOrToALowerPriority) {
  const AttachRequest urgent{.job = JobSpec{.peak = SizeSpec(GiB(4)), .priority = 1}};
  for (const auto& [client, wait] :
       {std::pair(Join("default"), 1h), {Join(WithPeak(GiB(4))), 0h}, {Join(urgent), 1h}}) {
    EXPECT_EQ(State(Ask(client, GiB(3), wait)), "granted");
    Die(client);
  }
}

TEST_F(ClimbTest, AClimberGetsItsStepThoughOthersWait) {
  Ask(Join("default"), GiB(7), 1h);
  const ChargeRequest step{
      .kind = ChargeKind::kReservation, .size = MiB(20), .preferred = MiB(500)};
  EXPECT_EQ(Granted(Ask(climbers_[0], step)).size, MiB(500));
  Advance(50ms);
  EXPECT_EQ(Granted(Ask(climbers_[0], step)).size, MiB(20));
}

TEST_F(PeakTest, AClimbersStepTakesAllTheRoomThatIsSafe) {
  Take(Join(WithPeak(GiB(6))), GiB(4));
  Advance(1s);
  const Caller climber = Join(WithPeak(GiB(6)));
  Take(climber, GiB(1));
  const ChargeRequest step{.kind = ChargeKind::kReservation, .size = MiB(20), .preferred = GiB(5)};
  EXPECT_EQ(Granted(Ask(climber, step)).size, GiB(1));
}

TEST_F(PeakTest, ChildrenShareTheirParentsCap) {
  Start({GiB(32)});
  Set("p", Limits({}, GiB(10)));
  Set("p/a", Limits(GiB(4)));
  Set("p/b", {});
  const Caller sibling = Join("p/b");
  Take(sibling, GiB(6));
  EXPECT_EQ(Refused(Ask(sibling, MiB(2))).failure.allocation_domain->name, "p");
  Die(sibling);

  Set("p/a", Limits({}));
  const Caller a = Join(WithPeak(GiB(8), "p/a"));
  const Caller b = Join(WithPeak(GiB(8), "p/b"));
  Take(a, GiB(5));
  const CallId half = Ask(b, GiB(5), 1h);
  Advance(5s);
  Take(a, GiB(3));
  Die(a);
  EXPECT_EQ(State(half), "granted");
  Take(b, GiB(3));
}

class TwoDeviceTest : public BrokerTest {
 protected:
  TwoDeviceTest() { Start({GiB(8), GiB(8)}); }

  // Two processes of one new job.
  std::pair<Caller, Caller> StartJob(const JobSpec& spec) {
    const Peer peer = NewPeer();
    const Attachment job = *broker().Attach(peer, {.job = spec});
    return {{peer.process, job.client}, Join(job.domain)};
  }
};

TEST_F(TwoDeviceTest, CrossedJobsWithoutPeaksAreADeadlock) {
  const auto [a0, a1] = StartJob({});
  const auto [b0, b1] = StartJob({});
  Take(a0, GiB(8), 0);
  Take(b1, GiB(8), 1);
  const CallId older = Ask(a1, GiB(8), 1h, 1);
  const CallId younger = Ask(b0, GiB(8), 1h, 0);
  Advance(1200ms);
  EXPECT_EQ(State(younger), "deadlock");
  Die(b1);
  EXPECT_EQ(State(older), "granted");
}

TEST_F(TwoDeviceTest, CrossedJobsWithPeaksTakeTurns) {
  const auto [a0, a1] = StartJob({.peak = SizeSpec(GiB(8))});
  const auto [b0, b1] = StartJob({.peak = SizeSpec(GiB(8))});
  Take(a0, GiB(8), 0);
  const CallId second = Ask(b1, GiB(8), 1h, 1);
  const CallId first = Ask(b0, GiB(8), 1h, 0);
  Advance(5s);
  Take(a1, GiB(8), 1);
  Advance(5s);
  Die(a0);
  Die(a1);
  EXPECT_EQ(State(first), "granted");
  EXPECT_EQ(State(second), "granted");
}

TEST_F(TwoDeviceTest, ABursterElsewhereDoesNotProlongAStall) {
  Take(Join("default"), GiB(3), 1);
  const Caller unrelated = Join({.peak = SizeSpec(GiB(7)), .devices = {1}});
  Take(unrelated, GiB(1), 1);
  Take(Join({.peak = SizeSpec(GiB(6)), .devices = {0}}), GiB(3));
  const CallId call = Ask(Join({.peak = SizeSpec(GiB(6)), .devices = {0}}), GiB(3), 1h);
  Advance(9s);
  Take(unrelated, MiB(2), 1);
  EXPECT_EQ(State(call), "waiting");
  Advance(1s);
  EXPECT_EQ(State(call), "granted");
}

TEST_F(TwoDeviceTest, PeaksOnDifferentDevicesDoNotMeet) {
  Take(Join({.peak = SizeSpec(GiB(8)), .devices = {0}}), GiB(4), 0);
  Take(Join({.peak = SizeSpec(GiB(8)), .devices = {1}}), GiB(4), 1);
}

}  // namespace
}  // namespace mb::core
