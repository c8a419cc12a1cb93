// Spilling as a source of reclaim, and restoring. Each device has 8 GiB.

#include "daemon/core/domains/desired_config.h"
#include "tests/daemon/core/spill_fixture.h"

namespace mb::core {
namespace {

using namespace std::chrono_literals;

TEST_F(SpillTest, TheLongestIdleProcessSpillsWhatAWaiterLacks) {
  Agent& older = Idle(GiB(3));
  Agent& newer = Idle(GiB(3));
  const CallId call = Borrow(Join("default"), GiB(4), 1min);
  EXPECT_EQ(Asked(older), GiB(2));
  EXPECT_EQ(Asked(newer), Bytes());
  MoveOut(older, GiB(1));
  EXPECT_EQ(State(call), "waiting");
  MoveOut(older, GiB(1));
  EXPECT_EQ(State(call), "granted");
  EXPECT_EQ(Asked(newer), Bytes());
  EXPECT_EQ(Device().spilled_bytes(), GiB(2).count());
  Die(older.caller);
  EXPECT_EQ(Device().spilled_bytes(), 0);
  EXPECT_EQ(StatusOf(broker()).host_bytes(), 0);
}

TEST_F(SpillTest, ALowerPriorityGoesFirstAndSeveralShareALargeLack) {
  Agent& older = Idle(GiB(4));
  Agent& lower = Idle(GiB(4), {.job = JobSpec{.priority = -1}});
  Borrow(Join("default"), GiB(5), 1min);
  EXPECT_EQ(Asked(lower), GiB(4));
  EXPECT_EQ(Asked(older), GiB(1));
}

TEST_F(SpillTest, NothingSpillsUntilEnoughIsIdleToServeAWaiter) {
  Agent& idle = Idle(GiB(2));
  Agent& busy = Busy(GiB(6));
  Borrow(Join("default"), GiB(3), 1min);
  Advance(2s);
  EXPECT_EQ(Asked(idle), Bytes());
  SetIdle(busy, true);
  EXPECT_EQ(Asked(idle), GiB(2));
  EXPECT_EQ(Asked(busy), GiB(1));
}

TEST_F(SpillTest, IdleCachesGoFirstAndAreLeftAloneWhileASpillCoversTheLack) {
  Agent& agent = Idle(GiB(6));
  const Caller cache = Join("default");
  Take(cache, GiB(2));
  ASSERT_TRUE(broker().SetOffer(cache, {.idle = true}).ok());
  const Caller asker = Join("default");
  const CallId first = Borrow(asker, GiB(1), 1min);
  EXPECT_EQ(Asked(agent), Bytes());
  ASSERT_TRUE(broker().AnswerPressure(cache, node().asks[cache.client].at(0).ask).ok());
  EXPECT_EQ(Asked(agent), GiB(1));
  broker().Cancel(first);
  Borrow(asker, GiB(1), 1min);
  EXPECT_EQ(node().asks[cache.client].size(), 1);
}

TEST_F(SpillTest, ASpillDoesNotLetUnmovableMemoryTakeTheRoomOfANearerPeak) {
  const AttachRequest with_peak{.job = JobSpec{.peak = SizeSpec(GiB(6))}};
  const Caller other = Join(with_peak);
  const Caller nearest = Join(with_peak);
  Take(other, GiB(2));
  Advance(1s);
  Take(nearest, GiB(4));
  Advance(1s);
  Agent& idle = Idle(GiB(1));
  const CallId call = Ask(other, MiB(1536), 1min);
  Advance(2s);
  ASSERT_EQ(Asked(idle), MiB(512));
  MoveOut(idle, MiB(512));
  EXPECT_EQ(State(call), "waiting");
  Die(nearest);
  EXPECT_EQ(State(call), "granted");
}

TEST_F(SpillTest, NothingSpillsBelowAMin) {
  Set("kept", Limits(GiB(5)));
  Agent& one = Idle(GiB(4), {.domain = "kept"});
  Agent& two = Idle(GiB(4), {.domain = "kept"});
  const Caller asker = Join("default");
  Borrow(asker, GiB(1), 1min);
  EXPECT_EQ(Notice(one).most, GiB(3));
  Borrow(asker, GiB(2), 1min);
  EXPECT_EQ(Asked(two), Bytes());
  Obey(one);
  Obey(one);
  Borrow(Join("default"), MiB(2), 1min);
  EXPECT_EQ(Asked(one) + Asked(two), Bytes());
}

TEST_F(SpillTest, ADomainsCapSpillsItsOwnProcessesEvenInsideItsMin) {
  Set("team", Limits(GiB(4), GiB(4)));
  Agent& outside = Idle(GiB(3));
  Agent& inside = Idle(GiB(3), {.domain = "team"});
  const CallId call = Borrow(Join("team"), GiB(3), 1min);
  EXPECT_EQ(Asked(outside), Bytes());
  Obey(inside);
  EXPECT_EQ(State(call), "granted");
  EXPECT_EQ(Domain("team").held_bytes(), GiB(4).count());
  EXPECT_EQ(Domain("team").spilled_bytes(), GiB(2).count());
}

TEST_F(SpillTest, AJobsMaxCountsWhatItHasSpilledAndItsFiguresDoNotMove) {
  Agent& agent = Idle(GiB(3), {.job = JobSpec{.max = SizeSpec(GiB(4))}});
  const auto used = [&] { return broker().GetUsage(agent.caller, 0)->domain_used; };
  const Caller passer = Join("default");
  Borrow(passer, GiB(7), 1min);
  agent.figures.spilled = agent.figures.host = GiB(2);
  Update(agent);
  EXPECT_EQ(used(), GiB(3));
  ASSERT_TRUE(broker().Shrink(agent.caller, {}, agent.reservation, GiB(2)).ok());
  Answer(agent);
  Die(passer);
  EXPECT_EQ(used(), GiB(3));
  EXPECT_EQ(broker().GetCap(NewPeer(), agent.domain, 0)->used, GiB(3));
  EXPECT_EQ(broker().GetUsage(agent.caller, 0)->free, GiB(1));

  const CallId sibling = Ask(Join(agent.domain), GiB(2), 2s);
  Advance(2s);
  EXPECT_EQ(State(sibling), "no_room");
  EXPECT_EQ(Asked(agent), Bytes());

  const CallId restore = AskToRestore(agent, kForever, /*growth=*/GiB(2));
  EXPECT_EQ(Added(restore), GiB(2));
  Update(agent);  // It is still copying.
  EXPECT_EQ(used(), GiB(3));
  MoveIn(agent, restore);
  EXPECT_EQ(used(), GiB(3));
  EXPECT_EQ(broker().GetUsage(agent.caller, 0)->job_spills, 1);
  EXPECT_EQ(broker().GetUsage(agent.caller, 0)->job_spilled_for, 2s);
}

TEST_F(SpillTest, NeitherTheRequesterNorANoSpillJobIsAsked) {
  Agent& outer = Idle(GiB(1), {.job = JobSpec{.no_spill = true}});
  Agent& inner = Idle(GiB(3), {.domain = outer.domain, .job = JobSpec{}});
  Agent& requester = Idle(GiB(4));
  Grow(requester, GiB(1));
  Advance(3s);
  EXPECT_EQ(Asked(outer) + Asked(inner) + Asked(requester), Bytes());
  EXPECT_TRUE(Mentions(Why(requester.caller),
                       {"Cannot be spilled:", "3 GiB of user0's pid", "--no-spill"}));
  EXPECT_TRUE(
      Mentions(broker().Attach(NewPeer(), {.domain = inner.domain})->why_no_spill, {"--no-spill"}));
}

TEST_F(SpillTest, ADeadlockIsNotRefusedWhileAWaiterCanBeSpilled) {
  Agent& first = Busy(GiB(4));
  const Caller unmovable = Join("default");
  Take(unmovable, GiB(4));
  const CallId ahead = Grow(first, GiB(2));
  const CallId behind = Ask(unmovable, GiB(2), 1min);
  Advance(3s);
  EXPECT_EQ(State(ahead) + " " + State(behind), "waiting waiting");
  Obey(first);
  EXPECT_EQ(State(behind), "granted");
}

TEST_F(SpillTest, OfTwoDeadlockedWaitersTheLaterIsSpilledAtOnce) {
  Agent& first = Busy(GiB(4));
  Agent& second = Busy(GiB(4));
  const CallId ahead = Grow(first, GiB(2));
  Grow(second, GiB(2));
  EXPECT_EQ(Asked(first), Bytes());
  EXPECT_TRUE(Notice(second).even_if_busy);
  Obey(second);
  EXPECT_EQ(State(ahead), "granted");
}

TEST_F(SpillTest, ADeadlockIsRefusedWhenTheHostHasNoRoom) {
  SetHostBudget(GiB(1));
  Agent& first = Busy(GiB(4));
  Agent& second = Busy(GiB(4));
  Grow(first, GiB(2));
  const CallId behind = Grow(second, GiB(2));
  SetIdle(first, true);
  SetIdle(second, true);
  Advance(2s);
  EXPECT_EQ(State(behind), "deadlock");
  EXPECT_TRUE(Mentions(Refused(behind).message, {"the host has no room"}));
}

TEST_F(SpillTest, JobsThatWereSpilledToTheirMinsAndOutgrowEachOtherAreDeadlocked) {
  const AttachRequest job{.job = JobSpec{.min = SizeSpec(GiB(3))}};
  Agent& first = Idle(GiB(4), job);
  Agent& second = Idle(GiB(4), job);
  const Caller passer = Join("default");
  Borrow(passer, GiB(2), kForever);
  Obey(first);
  Obey(second);
  Die(passer);
  const CallId ahead = Grow(first, GiB(2));
  const CallId behind = Grow(second, GiB(2));
  Advance(1500ms);
  EXPECT_EQ(State(ahead) + " " + State(behind), "waiting deadlock");
  Die(second.caller);
  EXPECT_EQ(State(ahead), "granted");
}

TEST_F(SpillTest, AWaiterIsNotSpilledWhileABurstThatHasJustBegunMayMakeTheRoom) {
  Agent& ahead = Busy(GiB(1));
  Agent& behind = Busy(GiB(2));
  Advance(2s);
  Busy(GiB(5));
  Grow(ahead, GiB(1));
  Grow(behind, GiB(1));
  Advance(999ms);
  EXPECT_EQ(Asked(behind), Bytes());
  Advance(1ms);
  EXPECT_EQ(Asked(behind), GiB(1));
}

TEST_F(SpillTest, ASilentProcessIsPassedOverAndKeepsItsHostAllowance) {
  SetHostBudget(GiB(5));
  Agent& silent = Idle(GiB(4));
  Agent& next = Idle(GiB(4));
  const CallId call = Borrow(Join("default"), GiB(1), 1min);
  for (int step = 0; step < 4; ++step) {
    Advance(1500ms);
    Update(silent);
  }
  EXPECT_EQ(Asked(next), Bytes());
  Advance(2s);
  EXPECT_EQ(Notice(next).host_limit, GiB(1));
  Obey(next);
  EXPECT_EQ(State(call), "granted");
  EXPECT_EQ(node().spills[silent.caller.client].size(), 1);
}

TEST_F(SpillTest, APoorAnswerPassesTheAskOnAndIsRepeatedEverMoreRarely) {
  for (const SpillOutcome outcome :
       {SpillOutcome::kBusy, SpillOutcome::kHostFull, SpillOutcome::kFailed, SpillOutcome::kDone}) {
    Begin();
    Agent& one = Idle(GiB(4));
    Agent& two = Idle(GiB(4));
    const CallId call = Borrow(Join("default"), GiB(1), 1h);
    Answer(one, outcome);
    EXPECT_EQ(Asked(two), GiB(1));
    Answer(two, outcome);
    for (int step = 0; step < 600; ++step) {
      Advance(100ms);
      if (!Asked(one).zero()) Answer(one, outcome);
      if (!Asked(two).zero()) Answer(two, outcome);
    }
    EXPECT_GT(one.answered, 5);
    EXPECT_LT(one.answered, 20);
    EXPECT_EQ(State(call), "waiting");
  }
}

TEST_F(SpillTest, ARequestWithNoTimeLeftWaitsForASpillThatIsUnderWay) {
  Agent& agent = Idle(GiB(8));
  const CallId call = Borrow(Join("default"), GiB(3));
  for (int step = 0; step < 3; ++step) {
    Advance(1500ms);
    MoveOut(agent, GiB(1));
  }
  EXPECT_EQ(State(call), "granted");
  Answer(agent);
  const CallId unlucky = Borrow(Join("default"), GiB(1));
  Advance(3s);
  EXPECT_EQ(State(unlucky), "no_room");
}

TEST_F(SpillTest, OneProcessComesInWhileAnotherGoesOut) {
  Agent& back = Idle(GiB(4));
  SpillOut(back, GiB(4));
  Agent& late = Idle(GiB(1));
  SpillOut(late, GiB(1));
  Agent& leaving = Idle(GiB(8));
  CallId restore = AskToRestore(back);
  EXPECT_EQ(Asked(leaving), GiB(4) + MiB(256));
  Advance(1ms);
  const CallId later = AskToRestore(late);
  for (int step = 0; step < 4; ++step) {
    MoveOut(leaving, MiB(512));
    EXPECT_EQ(Added(restore), MiB(512));
    MoveOut(leaving, MiB(512));  // Between its requests, too, the room is its own.
    MoveIn(back, restore);
    MoveIn(back, AskToRestore(back));
    if (step < 3) restore = AskToRestore(back);
    EXPECT_EQ(State(later), "waiting");
    EXPECT_EQ(Asked(back), Bytes());
  }
  EXPECT_EQ(back.figures.spilled, Bytes());
}

TEST_F(SpillTest, AProcessThatWakesDuringItsSpillDoesNotTakeTheRoomBack) {
  Agent& agent = Idle(GiB(8));
  const CallId call = Borrow(Join("default"), GiB(2), 1min);
  MoveOut(agent, GiB(1));
  const CallId restore = AskToRestore(agent);
  EXPECT_EQ(State(restore), "waiting");
  MoveOut(agent, GiB(1));
  EXPECT_EQ(State(call), "granted");
}

TEST_F(SpillTest, OfTwoHalfSpilledProcessesTheLaterSpillsMore) {
  Agent& first = Idle(GiB(6));
  SpillOut(first, GiB(3));
  SetIdle(first, false);
  Agent& second = Idle(GiB(5));
  const Caller passer = Join("default");
  Borrow(passer, GiB(2), 1min);
  Obey(second);
  const CallId ahead = AskToRestore(first);
  const CallId behind = AskToRestore(second);
  EXPECT_EQ(Asked(first), Bytes());
  Obey(second);
  EXPECT_EQ(State(ahead) + " " + State(behind), "granted waiting");
}

TEST_F(SpillTest, ARestoreWaitsOutALoweredCapAndAFreezeAndHoldsNobodyBack) {
  Set("team", {});
  Agent& agent = Idle(GiB(4), {.domain = "team"});
  SpillOut(agent, GiB(4));
  const Caller other = Join("default");
  const ChargeId large = Granted(Borrow(other, GiB(6))).id;
  const CallId restore = AskToRestore(agent);
  Advance(5s);
  EXPECT_EQ(State(Borrow(Join("default"), GiB(1))), "granted");
  Set("team", Limits({}, GiB(2)));
  Free(other, large);
  Advance(1h);
  ASSERT_TRUE(broker().FreezeDomain("team", true).ok());
  Set("team", Limits({}));
  Advance(1h);
  EXPECT_EQ(State(restore), "waiting");
  ASSERT_TRUE(broker().FreezeDomain("team", false).ok());
  Settle();
  EXPECT_EQ(State(restore), "granted");
}

TEST_F(SpillTest, ARestoreIsRefusedAtItsDeadlineAndNeverAsADeadlock) {
  Agent& agent = Idle(GiB(6));
  SpillOut(agent, GiB(2));
  agent.figures.movable = Bytes();
  Update(agent);
  const Caller other = Join("default");
  Borrow(other, GiB(4));
  const CallId growth = Borrow(other, GiB(1), 1h);
  const CallId restore = AskToRestore(agent, 1min);
  Advance(59s);
  EXPECT_EQ(State(growth) + " " + State(restore), "deadlock waiting");
  Advance(1s);
  EXPECT_EQ(State(restore), "no_room");
  EXPECT_TRUE(Mentions(Refused(restore).message, {"a restore of 2 GiB"}));
}

TEST_F(SpillTest, ARestoreWaitsAlthoughItsUserHasTheMostWaiters) {
  Agent& agent = Idle(GiB(4), {}, 5);
  SpillOut(agent, GiB(4));
  Borrow(Join("default"), GiB(8));
  for (int client = 0; client < 2; ++client) {
    const Caller waiter = Join("default", 5);
    for (size_t call = 0; call < kMaxWaitersPerClient; ++call) {
      broker().Charge(node().NextCall(), waiter, {.size = GiB(8), .wait = 1h});
    }
  }
  EXPECT_EQ(State(Ask(Join("default", 5), GiB(1), 1h)), "OUT_OF_RANGE");
  EXPECT_EQ(State(AskToRestore(agent)), "waiting");
}

TEST_F(SpillTest, NoRoomIsKeptForThePeakOfASpilledJob) {
  Agent& burster = Idle(GiB(5), {.job = JobSpec{.peak = SizeSpec(GiB(6))}});
  const Caller asker = Join("default");
  const CallId call = Borrow(asker, GiB(5), 1min);
  Obey(burster);
  EXPECT_EQ(State(call), "granted");
  const CallId restore = AskToRestore(burster);
  Die(asker);
  EXPECT_EQ(State(restore), "granted");
}

TEST_F(SpillTest, KeptCopiesOfOthersAreDroppedWhenTheHostBudgetIsShort) {
  SetHostBudget(GiB(3));
  Agent& keeper = Idle(GiB(3));
  SpillOut(keeper, GiB(3));
  MoveIn(keeper, AskToRestore(keeper));
  SetIdle(keeper, false);
  Agent& victim = Idle(GiB(5));
  const Caller asker = Join("default");
  const CallId call = Borrow(asker, GiB(2), 1min);
  EXPECT_EQ(node().drops[keeper.caller.client], 1);
  EXPECT_EQ(Asked(victim), Bytes());
  keeper.figures.host = keeper.figures.kept = Bytes();
  Update(keeper);
  EXPECT_EQ(Notice(victim).host_limit, GiB(3));
  Obey(victim);
  EXPECT_EQ(State(call), "granted");

  const Caller unlucky = Join("default");
  Borrow(unlucky, GiB(2), 1min);
  EXPECT_EQ(Asked(victim), Bytes());
  EXPECT_TRUE(
      Mentions(Why(unlucky), {"the host has no room", "2 GiB of the 3.375 GiB", "it is busy"}));
  ASSERT_TRUE(broker().Reconfigure({.budgets = {GiB(8), GiB(8)}, .spill = {true, GiB(5)}}).ok());
  EXPECT_EQ(Asked(victim), GiB(2));
}

TEST_F(SpillTest, TwoProcessesChangePlacesInStepsWhenTheHostCannotHoldBoth) {
  SetHostBudget(GiB(5) - MiB(384));
  Agent& back = Idle(GiB(4));
  SpillOut(back, GiB(4));
  Agent& leaving = Idle(GiB(8));
  for (int step = 0; step < 4; ++step) {
    const CallId restore = AskToRestore(back);
    EXPECT_EQ(node().drops[back.caller.client], step);
    back.figures.host -= std::exchange(back.figures.kept, {});
    Update(back);
    EXPECT_EQ(Asked(leaving), GiB(1));
    Obey(leaving);
    MoveIn(back, restore);
  }
  EXPECT_EQ(back.figures.spilled, Bytes());
}

TEST_F(SpillTest, ARestoreIsGrantedNoMoreThanWasSpilled) {
  Agent& agent = Idle(GiB(4));
  SpillOut(agent, GiB(1));
  EXPECT_EQ(Added(AskToRestore(agent, kForever, /*growth=*/GiB(2))), GiB(1));
}

TEST_F(SpillTest, NobodyIsAskedWhileSpillingIsOff) {
  Agent& agent = Idle(GiB(8));
  ASSERT_TRUE(broker().Reconfigure({.budgets = {GiB(8), GiB(8)}, .spill = {false}}).ok());
  EXPECT_EQ(State(Borrow(Join("default"), GiB(1))), "no_room");
  EXPECT_EQ(Asked(agent), Bytes());
  EXPECT_EQ(Device().clients(0).unmovable_bytes(), GiB(8).count());
}

TEST_F(SpillTest, ARestartInMidSpillLosesNothing) {
  SetHostBudget(GiB(6));
  Agent& agent = Idle(GiB(8));
  const Caller asker = Join("default");
  Borrow(asker, GiB(3), 1min);
  MoveOut(agent, GiB(1));
  Restart();
  EXPECT_EQ(Device().spilled_bytes(), GiB(1).count());
  EXPECT_EQ(StatusOf(broker()).host_bytes(), GiB(6).count());
  const CallId call = Borrow(asker, GiB(3), 1min);
  MoveOut(agent, GiB(1));
  Answer(agent);
  EXPECT_EQ(StatusOf(broker()).host_bytes(), GiB(2).count());
  Listen(agent);
  EXPECT_EQ(Asked(agent), GiB(1));
  Obey(agent);
  EXPECT_EQ(State(call), "granted");
  Restart();
  EXPECT_EQ(Device().spilled_bytes(), GiB(3).count());
}

TEST_F(SpillTest, SamplesDuringASpillDoNotShrinkTheCapacity) {
  settings_.devices[0].sampled = true;
  Begin();
  Agent& agent = Idle(GiB(8));
  node().devices[0].outside = {GiB(8), {{PidOf(agent), GiB(8)}}};
  Borrow(Join("default"), GiB(6), 1min);
  // The driver's total is read a moment before its list.
  for (uint64_t held = 8; held > 4; --held) {
    broker().OnSample(0, DeviceSample{GiB(held), {{PidOf(agent), GiB(held - 1)}}}, false);
    EXPECT_EQ(Device().capacity_bytes(), GiB(8).count());
    MoveOut(agent, GiB(1));
  }
}

TEST_F(SpillTest, StatusSaysWhatCannotMoveAndTheRingHasEachMove) {
  Agent& agent = Busy(GiB(3));
  agent.figures.movable = GiB(2);
  agent.figures.exported = GiB(1);
  agent.figures.moves = {{false, GiB(1), 7}, {true, GiB(1), 9}};
  Update(agent);
  EXPECT_EQ(node().activity.back().kind, EventKind::kRestore);
  EXPECT_EQ(node().activity.back().duration_ns, 9);
  Take(Join("default"), GiB(2));
  const v1::DeviceStatus status = Device();
  EXPECT_EQ(status.clients(0).unmovable_bytes(), GiB(1).count());
  EXPECT_EQ(status.clients(0).why_unmovable(), "shared with other processes");
  EXPECT_EQ(status.clients(1).unmovable_bytes(), GiB(2).count());
  EXPECT_EQ(status.clients(1).why_unmovable(), "segments of the client library");
}

}  // namespace
}  // namespace mb::core
