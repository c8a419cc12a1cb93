// Busy processes that do not fit together. Each device has 8 GiB.

#include "tests/daemon/core/spill_fixture.h"

namespace mb::core {
namespace {

using namespace std::chrono_literals;

class TurnTest : public SpillTest {
 protected:
  // `in` gets `growth` at the cost of `out`, in a switch that takes `time`.
  void Switch(Agent& out, Agent& in, CallId growth, Duration time) {
    ASSERT_NE(Asked(out), Bytes());
    Advance(time);
    Obey(out);
    Use(in, growth);
  }
  // How long it takes until `agent` is asked to spill.
  Duration TimeUntilAsked(const Agent& agent) {
    const Instant began = node().Now();
    while (Asked(agent).zero() && node().Now() < began + 1h) Advance(10ms);
    return node().Now() - began;
  }
};

TEST_F(TurnTest, AJobThatHasRunForLongMakesRoomAtOnceAndGetsItBackAfterATurn) {
  Agent& trainer = Busy(GiB(5));
  Advance(1min);
  Agent& notebook = Busy(MiB(2));
  const CallId cell = Grow(notebook, GiB(4));
  EXPECT_TRUE(Notice(trainer).even_if_busy);
  Switch(trainer, notebook, cell, 500ms);
  const CallId restore = AskToRestore(trainer);
  EXPECT_EQ(TimeUntilAsked(notebook), 10s);
  Obey(notebook);
  EXPECT_EQ(State(restore), "granted");
}

TEST_F(TurnTest, RanksThatWaitForEachOtherGetTheirTurnTogether) {
  Agent& first = Busy(GiB(2), {.job = JobSpec{}});
  Agent& second = Busy(GiB(2), {.domain = first.domain});
  Advance(1min);
  Agent& trainer = Busy(MiB(2));
  const CallId growth = Grow(trainer, GiB(8) - MiB(2));
  Advance(100ms);
  Obey(first);
  Obey(second);
  Use(trainer, growth);
  // The second is at a barrier, and makes no call until the first has reached it.
  SetIdle(second, true);
  const CallId first_back = AskToRestore(first);
  TimeUntilAsked(trainer);
  Advance(500ms);
  Obey(trainer);
  MoveIn(first, first_back);
  AskToRestore(trainer);
  Advance(100ms);

  const CallId second_back = AskToRestore(second);
  SetIdle(first, true);
  Advance(1s);
  EXPECT_EQ(Asked(first), Bytes());
  ASSERT_NE(Asked(trainer), Bytes());
  Obey(trainer);
  EXPECT_EQ(State(second_back), "granted");
}

TEST_F(TurnTest, RanksThatDoNotFitTogetherStillMakeRoomForEachOther) {
  Agent& first = Busy(GiB(5), {.job = JobSpec{}});
  Grow(Busy(MiB(2), {.domain = first.domain}), GiB(5));
  SetIdle(first, true);
  Advance(1s);
  EXPECT_NE(Asked(first), Bytes());
}

TEST_F(TurnTest, ASwitchThatWasHeldUpEarnsNoLongerTurnThanASlowOne) {
  Agent& trainer = Busy(GiB(5));
  Advance(1min);
  Agent& notebook = Busy(MiB(2));
  Switch(trainer, notebook, Grow(notebook, GiB(4)), 6s);
  AskToRestore(trainer);
  const Duration turn = TimeUntilAsked(notebook);
  EXPECT_GT(turn, 31s);
  EXPECT_LT(turn, 32s);
}

TEST_F(TurnTest, AJobThatHasJustStartedHasATurnByItsSize) {
  Agent& first = Busy(GiB(5));
  Agent& second = Busy(MiB(2));
  Grow(second, GiB(5));
  const Duration turn = TimeUntilAsked(first);
  EXPECT_GT(turn, 2s);
  EXPECT_LT(turn, 3s);
}

TEST_F(TurnTest, AFirstTurnStartsWithTheFirstMemoryOfAnyKind) {
  Advance(1h);
  Agent& first = Busy(MiB(2), {}, 0, /*movable=*/false);
  Use(first, Grow(first, GiB(5)));
  Grow(Busy(MiB(2)), GiB(5));
  EXPECT_GT(TimeUntilAsked(first), 2s);
}

TEST_F(TurnTest, ShortPausesDoNotGiveALongRunANewTurn) {
  Agent& trainer = Busy(GiB(5));
  Advance(1min);
  SetIdle(trainer, true);
  Advance(200ms);
  SetIdle(trainer, false);
  Grow(Busy(MiB(2)), GiB(5));
  EXPECT_NE(Asked(trainer), Bytes());
}

TEST_F(TurnTest, AHigherPriorityNeedsNoTurnAndGivesNone) {
  Agent& batch = Busy(GiB(5));
  Agent& urgent = Busy(MiB(2), {.job = JobSpec{.priority = 1}});
  Switch(batch, urgent, Grow(urgent, GiB(5)), 100ms);
  AskToRestore(batch);
  Advance(1h);
  EXPECT_EQ(Asked(urgent), Bytes());
  EXPECT_NE(Why(batch.caller).find("works at a higher priority"), std::string::npos);
  EXPECT_EQ(Device().waiters(0).waits_for(), "a higher priority");
  SetIdle(urgent, true);
  EXPECT_NE(Asked(urgent), Bytes());
}

TEST_F(TurnTest, OnlyAWaitThatTheUserChoseEndsBeforeItsTurnComes) {
  Agent& urgent = Busy(GiB(7), {.job = JobSpec{.priority = 1}});
  const CallId by_default = Grow(Busy(MiB(2)), GiB(5));
  const CallId chosen = Grow(Busy(MiB(2)), GiB(5), 1min);
  Advance(1h);
  EXPECT_EQ(State(by_default) + " " + State(chosen), "waiting no_room");
  Die(urgent.caller);
  EXPECT_EQ(State(by_default), "granted");
}

TEST_F(TurnTest, AProcessThatNeverDrainsGetsLongerToAndIsThenLeftAlone) {
  Agent& persistent = Busy(GiB(7));
  Advance(1min);
  const CallId call = Grow(Busy(MiB(2)), GiB(5));
  for (const Duration drain : {5s, 10s, 20s, 40s, 80s}) {
    TimeUntilAsked(persistent);
    EXPECT_EQ(Notice(persistent).drain, drain);
    Answer(persistent, SpillOutcome::kBusy);
  }
  Advance(6min);
  EXPECT_EQ(Asked(persistent), Bytes());
  EXPECT_EQ(State(call), "no_room");
}

TEST_F(TurnTest, AProcessFinishesGrowingBeforeTheOneThatMadeRoomComesBack) {
  Agent& trainer = Busy(GiB(7));
  Advance(1min);
  Agent& server = Busy(GiB(1));
  Switch(trainer, server, Grow(server, GiB(1)), 1ms);
  const CallId restore = AskToRestore(trainer);
  for (int layer = 0; layer < 4; ++layer) {
    SetIdle(server, true);  // It reads the next layer from the disk.
    Advance(800ms);
    EXPECT_EQ(Asked(server), Bytes());
    const CallId growth = Grow(server, GiB(1));
    if (!Asked(trainer).zero()) Obey(trainer);
    Use(server, growth);
  }
  EXPECT_EQ(State(restore), "waiting");
  SetIdle(server, true);
  EXPECT_EQ(TimeUntilAsked(server), 1s);
}

TEST_F(TurnTest, ProcessesThatLoadAtOnceGrowOneAfterAnother) {
  Agent& loaded = Idle(GiB(6));
  Agent& first = Busy(GiB(1));
  Agent& second = Busy(GiB(1));
  Advance(2s);
  CallId growth = Grow(first, GiB(1));
  Advance(1ms);
  const CallId behind = Grow(second, MiB(64));
  for (int layer = 0; layer < 3; ++layer) {
    Switch(loaded, first, growth, 10ms);
    Advance(500ms);
    EXPECT_EQ(State(behind), "waiting");
    EXPECT_EQ(Asked(loaded), Bytes());
    if (layer < 2) growth = Grow(first, GiB(1));
  }
  Advance(500ms);
  EXPECT_EQ(State(behind), "granted");
}

TEST_F(TurnTest, APauseThatIsShorterThanASwitchDoesNotEndATurn) {
  Agent& trainer = Idle(GiB(5));
  Agent& other = Busy(MiB(2));
  Advance(100ms);
  Switch(trainer, other, Grow(other, GiB(5)), 500ms);
  const CallId restore = AskToRestore(trainer);
  TimeUntilAsked(other);
  Advance(500ms);
  Obey(other);
  SetIdle(trainer, false);
  MoveIn(trainer, restore);
  AskToRestore(other);
  for (int step = 0; step < 10; ++step) {
    SetIdle(trainer, true);
    Advance(300ms);
    SetIdle(trainer, false);
    Advance(300ms);
  }
  EXPECT_EQ(Asked(trainer), Bytes());
  SetIdle(trainer, true);
  EXPECT_LT(TimeUntilAsked(trainer), 2s);
}

// Servers that are asked in turn each wake just as they have been spilled.
TEST_F(TurnTest, ALongRestIsNoPauseEvenIfItEndsRightAfterASpill) {
  Agent& server = Idle(GiB(5));
  Agent& other = Busy(MiB(2));
  Advance(3s);
  Switch(server, other, Grow(other, GiB(5)), 500ms);
  SetIdle(other, true);
  const CallId restore = AskToRestore(server);
  TimeUntilAsked(other);
  Advance(500ms);
  Obey(other);
  SetIdle(server, false);
  server.figures.moves = {{.restore = true, .bytes = Added(restore)}};
  MoveIn(server, restore);
  server.figures.moves.clear();
  SetIdle(server, true);
  AskToRestore(other);
  EXPECT_LE(TimeUntilAsked(server), 100ms);
}

TEST_F(TurnTest, ASwitchMakesRoomForTheCacheThatWasEmptiedToo) {
  Agent& first = Busy(GiB(6));
  Lend(first, GiB(5));
  Agent& second = Busy(GiB(6));
  Advance(1min);
  Grow(first, GiB(2));
  EXPECT_EQ(Asked(second), GiB(4));
}

TEST_F(TurnTest, AProcessThatOutgrowsTheDeviceIsRefusedAndNobodyMovesForIt) {
  Agent& neighbour = Idle(GiB(4));
  Agent& finder = Busy(GiB(4));
  Switch(neighbour, finder, Grow(finder, GiB(3)), 100ms);
  AskToRestore(neighbour);
  const CallId too_much = Grow(finder, GiB(2));
  Advance(1200ms);
  EXPECT_EQ(State(too_much), "deadlock");
  const CallId again = Grow(finder, GiB(1) + MiB(2));
  Advance(1ms);
  EXPECT_EQ(State(again), "deadlock");
  EXPECT_EQ(Asked(neighbour) + Asked(finder), Bytes());
}

TEST_F(TurnTest, ASpilledProcessWhoseGrowthMustWaitAnywayStillHasRoomMadeForIt) {
  Agent& server = Idle(GiB(4));
  SpillOut(server, GiB(2));
  Agent& neighbour = Idle(GiB(5));
  Advance(1min);
  const CallId call = Ask(server.caller, {.kind = ChargeKind::kReservation,
                                          .size = MiB(64),
                                          .target = server.reservation,
                                          .wait = 1h,
                                          .driver_refused = true,
                                          .movable = true});
  EXPECT_EQ(State(call), "waiting");
  Obey(neighbour);
  EXPECT_EQ(State(call), "granted");
}

TEST_F(TurnTest, ADefaultWaitOfZeroStillGetsItsTurn) {
  Agent& first = Busy(GiB(7));
  const CallId call = Ask(
      Join("default"),
      {.kind = ChargeKind::kReservation, .size = GiB(5), .movable = true, .default_wait = true});
  EXPECT_GT(TimeUntilAsked(first), 2s);
  Obey(first);
  EXPECT_EQ(State(call), "granted");
}

TEST_F(TurnTest, NobodyIsRestoredIntoWhatAProcessFreesBetweenTheStepsOfItsTurn) {
  Agent& waiting = Busy(GiB(5));
  Advance(1min);
  Agent& stepping = Busy(MiB(2));
  Switch(waiting, stepping, Grow(stepping, GiB(5)), 500ms);
  const CallId restore = AskToRestore(waiting);
  ASSERT_TRUE(broker().Shrink(stepping.caller, {}, stepping.reservation, GiB(5)).ok());
  Advance(9s);
  EXPECT_EQ(State(restore), "waiting");
  const std::string name = "user0's pid " + std::to_string(PidOf(stepping));
  EXPECT_TRUE(Mentions(Why(waiting.caller), {"kept for " + name + ", whose turn has begun"}));
  Advance(1s);
  EXPECT_EQ(State(restore), "granted");
  EXPECT_EQ(node().activity.back().wait_cause, "it was the turn of " + name);
}

TEST_F(TurnTest, AProcessThatHasBegunToExitKeepsNoRoom) {
  Agent& waiting = Busy(GiB(5));
  Advance(1min);
  Agent& ending = Busy(MiB(2));
  Switch(waiting, ending, Grow(ending, GiB(5)), 500ms);
  const CallId restore = AskToRestore(waiting);
  ASSERT_TRUE(broker().Shrink(ending.caller, {}, ending.reservation, GiB(5)).ok());
  ending.figures = {.exiting = true};
  Update(ending);
  EXPECT_EQ(State(restore), "granted");
}

TEST_F(TurnTest, NoBusyProcessMovesForAWaiterWhoseRoomAnEarlierOneWouldTakeAtOnce) {
  Agent& old = Busy(GiB(3));
  Advance(1min);
  Agent& young = Busy(GiB(4));
  Advance(1s);
  Grow(Busy(MiB(2)), GiB(7));
  Grow(Busy(MiB(2)), GiB(2));
  EXPECT_EQ(Asked(old), Bytes());
  EXPECT_LT(TimeUntilAsked(young), 2s);
}

TEST_F(TurnTest, AProcessThatIsRefusedAsTooLargeKeepsItsTurnToTryLess) {
  Agent& neighbour = Busy(GiB(5));
  Advance(1min);
  Agent& finder = Busy(MiB(2));
  Switch(neighbour, finder, Grow(finder, GiB(7)), 500ms);
  AskToRestore(neighbour);
  const CallId too_large = Grow(finder, GiB(2));
  SetIdle(finder, true);
  Advance(1500ms);
  ASSERT_EQ(State(too_large), "deadlock");
  EXPECT_EQ(Asked(finder), Bytes());
  EXPECT_LT(TimeUntilAsked(finder), 1s);
}

TEST_F(TurnTest, ATurnDoesNotEndBeforeItsRestoreCould) {
  Agent& agent = Idle(GiB(6));
  SpillOut(agent, GiB(5));
  ASSERT_EQ(State(AskToRestore(agent)), "granted");
  SetIdle(agent, false);
  Grow(Busy(MiB(2)), GiB(3));
  EXPECT_GT(TimeUntilAsked(agent), 2s);
}

TEST_F(TurnTest, OnlyASmallProcessIsRestoredAheadOfTheNextInTurn) {
  Agent& large = Idle(GiB(4));
  SpillOut(large, GiB(4));
  Agent& small = Idle(MiB(128));
  SpillOut(small, MiB(128));
  Agent& running = Busy(GiB(3));
  Grow(Busy(MiB(2)), GiB(7));
  ASSERT_EQ(Asked(running), Bytes());
  EXPECT_EQ(State(AskToRestore(large)), "waiting");
  EXPECT_EQ(State(AskToRestore(small)), "granted");
}

TEST_F(TurnTest, ASmallJobNeedNotSitOutTheTurnsOfLargeOnes) {
  Agent& waiting = Busy(GiB(5));
  Advance(1min);
  Agent& running = Busy(MiB(2));
  Agent& small = Busy(MiB(2));
  Switch(waiting, running, Grow(running, GiB(5)), 500ms);
  AskToRestore(waiting);
  Advance(2s);
  const CallId call = Grow(small, GiB(2));
  Obey(waiting);
  EXPECT_EQ(State(call), "granted");
  EXPECT_EQ(Asked(running), Bytes());
}

TEST_F(TurnTest, NobodyMovesUnderADomainsMaxWhileTheDeviceCannotMakeRoom) {
  ASSERT_TRUE(broker().SetDomain("team", {.max = SizeSpec(GiB(4))}).ok());
  Agent& teammate = Idle(GiB(2), {.domain = "team"});
  const Caller outsider = Join("default");
  Take(outsider, GiB(6));
  const CallId call = Borrow(Join("team"), GiB(3), 1h);
  Advance(1min);
  EXPECT_EQ(Asked(teammate), Bytes());
  Die(outsider);
  Obey(teammate);
  EXPECT_EQ(State(call), "granted");
}

TEST_F(TurnTest, ARestoreHasRoomMadeForWhatWasSpilledAfterItAskedToo) {
  Agent& agent = Idle(GiB(4));
  SpillOut(agent, GiB(3));
  Agent& neighbour = Idle(GiB(6));
  Advance(1min);
  Ask(agent.caller, {.kind = ChargeKind::kReservation,
                     .size = GiB(1),
                     .target = agent.reservation,
                     .wait = kForever,
                     .restore_least = MiB(128)});
  EXPECT_GE(Asked(neighbour), GiB(2));
}

TEST_F(TurnTest, AProcessThatReachedItsHostLimitIsAskedForTheRestAtOnce) {
  Agent& agent = Idle(GiB(6));
  Advance(1min);
  Grow(Busy(MiB(2)), GiB(4));
  MoveOut(agent, GiB(1));
  Answer(agent, SpillOutcome::kHostBudget);
  EXPECT_GE(Asked(agent), GiB(1));
}

TEST_F(TurnTest, NobodyGrowsIntoTheRoomThatAnExchangeHasFreed) {
  SetHostBudget(GiB(2));
  Agent& agent = Idle(GiB(4));
  SpillOut(agent, GiB(2));
  MoveOut(agent, MiB(256));
  EXPECT_EQ(State(Borrow(Join("default"), GiB(6) + MiB(256))), "no_room");
  EXPECT_EQ(State(Borrow(Join("default"), GiB(6))), "granted");
}

TEST_F(TurnTest, WaitersThatCanTakeTurnsOnceANeighbourEndsAreNotDeadlocked) {
  Agent& neighbour = Unmovable(GiB(1));
  Agent& first = Busy(GiB(3));
  Agent& second = Busy(GiB(3));
  const CallId one = Grow(first, MiB(4608));
  const CallId other = Grow(second, MiB(4608));
  Advance(1min);
  EXPECT_EQ(State(one) + " " + State(other), "waiting waiting");
  Die(neighbour.caller);
  Obey(second);
  EXPECT_EQ(State(one), "granted");
}

TEST_F(TurnTest, OneThatCanBeSpilledIsNotRefusedForADeadlockOfOthers) {
  Agent& movable = Busy(GiB(1));
  Agent& first = Unmovable(GiB(3));
  Agent& second = Unmovable(GiB(3));
  const CallId earliest = Grow(movable, GiB(3));
  Advance(1ms);
  const CallId next = Grow(first, GiB(3));
  Advance(1ms);
  Grow(second, GiB(3));
  Advance(2s);
  EXPECT_EQ(State(earliest) + " " + State(next), "waiting deadlock");
}

TEST_F(TurnTest, NoBusyProcessMovesForOneThatATurnKeepsOutAnyway) {
  Agent& waiting = Busy(GiB(7));
  Advance(1min);
  Agent& stepping = Busy(MiB(2));
  Switch(waiting, stepping, Grow(stepping, GiB(5)), 500ms);
  AskToRestore(waiting);
  ASSERT_TRUE(broker().Shrink(stepping.caller, {}, stepping.reservation, GiB(5)).ok());
  Agent& passer = Busy(GiB(2));
  Advance(9s);
  EXPECT_EQ(Asked(passer), Bytes());
  Advance(1s);
  EXPECT_NE(Asked(passer), Bytes());
}

TEST_F(TurnTest, WhatAPassingRequestIsGrantedIsNotCountedAsRoomForTheWaiter) {
  Unmovable(GiB(3));
  Agent& passer = Busy(GiB(1));
  Advance(1min);
  const CallId stuck = Grow(Busy(MiB(2)), GiB(6));
  passer.figures.movable = GiB(3);  // It reports ahead of its reservation.
  Update(passer);
  EXPECT_EQ(State(Grow(passer, GiB(2))), "granted");
  EXPECT_EQ(State(stuck), "waiting");
  EXPECT_EQ(Asked(passer), Bytes());
}

}  // namespace
}  // namespace mb::core
