// Guarantees, the queue and deadlocks.

#include "tests/daemon/core/broker_fixture.h"

namespace mb::core {
namespace {

using namespace std::chrono_literals;
using AdmissionTest = BrokerTest;

TEST_F(AdmissionTest, WhatCanNeverFitIsRefusedAtOnce) {
  Set("a", Limits({}, GiB(1)));
  const Refusal refusal = Refused(Ask(Join("a"), GiB(2), 60s));
  EXPECT_EQ(refusal.failure.source, FailureSource::kReservationLimit);
  EXPECT_TRUE(Mentions(refusal.message, {"2 GiB", "1 GiB max", "domain set a --max 2GiB"}));
}

TEST_F(AdmissionTest, AWaiterIsGrantedByAFreeAndRefusedAtItsDeadline) {
  const Caller holder = Join("default");
  const ChargeId first = Take(holder, GiB(4));
  Take(holder, GiB(4));
  const CallId served = Ask(Join("default"), GiB(4), 10s);
  const CallId late = Ask(Join("default"), GiB(4), 10s);
  Advance(5s);
  Free(holder, first);
  EXPECT_EQ(State(served), "granted");
  Advance(4999ms);
  EXPECT_EQ(State(late), "waiting");
  Advance(1ms);
  EXPECT_EQ(Refused(late).failure.source, FailureSource::kPhysical);
}

TEST_F(AdmissionTest, AQuietWaitSetsNoTimerButItsDeadline) {
  Take(Join("default"), GiB(8));
  Ask(Join("default"), GiB(1), 1h);
  const Instant deadline = node().Now() + 1h;
  Advance(1s);
  EXPECT_EQ(broker().NextTick(), deadline);
}

TEST_F(AdmissionTest, WaitersGoByPriorityThenArrivalAndARetryKeepsItsPlace) {
  Set("low", {});
  Set("high", {.priority = 5});
  Set("raised", {});
  const Caller holder = Join("default");
  std::vector<ChargeId> held(4);
  for (ChargeId& id : held) id = Take(holder, GiB(2));

  const Caller retrier = Join("low");
  EXPECT_EQ(State(Ask(retrier, {.id = RequestId{1}, .size = GiB(2)})), "no_room");
  Advance(1ms);
  const CallId last = Ask(Join("low"), GiB(2), 1h);
  const CallId second = Ask(Join("high"), GiB(2), 1h);
  const CallId first = Ask(Join("raised"), GiB(2), 1h);
  const CallId third = Ask(retrier, {.id = RequestId{1}, .size = GiB(2), .wait = 1h});
  Set("raised", {.priority = 9});
  for (const CallId call : {first, second, third, last}) {
    EXPECT_EQ(State(call), "waiting");
    Free(holder, held.back());
    held.pop_back();
    EXPECT_EQ(State(call), "granted");
  }
}

TEST_F(AdmissionTest, AnUnusedGuaranteeIsNeverLent) {
  Start({GiB(16)});
  for (const char* name : {"a", "b", "c", "d"}) Set(name, Limits(GiB(2), GiB(12)));
  const Caller greedy = Join("a");
  EXPECT_TRUE(Mentions(Refused(Ask(greedy, GiB(11), 1h)).message, {"6 GiB is guaranteed"}));
  Take(greedy, GiB(10));
  const CallId more = Ask(Join("a"), MiB(2), 1h);
  Advance(5s);
  for (const char* name : {"b", "c", "d"}) Take(Join(name), GiB(2));
  EXPECT_EQ(State(more), "waiting");
}

TEST_F(AdmissionTest, SmallRequestsPassALargeOneOnlyForAWhile) {
  const Caller small = Join("default");
  const ChargeId early = Take(small, GiB(2));
  const CallId large = Ask(Join("default"), GiB(7), 1h);
  Advance(900ms);
  const ChargeId passed = Take(small, GiB(2));
  Advance(100ms);
  const CallId behind = Ask(Join("default"), GiB(2), 1h);
  EXPECT_EQ(State(behind), "waiting");
  EXPECT_TRUE(Mentions(Refused(Ask(small, MiB(2))).message, {"kept for pid", "7 GiB"}));
  Free(small, early);
  Free(small, passed);
  EXPECT_EQ(State(large), "granted");
  EXPECT_EQ(State(behind), "waiting");
}

TEST_F(AdmissionTest, AWaiterThatDiesOrCancelsStopsBlocking) {
  Take(Join("default"), GiB(2));
  const Caller dying = Join("default");
  Ask(dying, GiB(7), 1h);
  const CallId cancelled = Ask(Join("default"), GiB(7), 1h);
  Advance(2s);
  const CallId behind = Ask(Join("default"), GiB(1), 1h);
  Die(dying);
  EXPECT_EQ(State(behind), "waiting");
  broker().Cancel(cancelled);
  Settle();
  EXPECT_EQ(State(cancelled), "CANCELLED");
  EXPECT_EQ(State(behind), "granted");
}

TEST_F(AdmissionTest, AWaiterBlocksOnlyTheLimitThatItLacks) {
  Set("a", Limits({}, GiB(2)));
  Take(Join("a"), GiB(1));
  Ask(Join("a"), GiB(2), 1h);
  Advance(2s);
  Take(Join("default"), GiB(1));
  EXPECT_EQ(State(Ask(Join("a"), MiB(2))), "queued");
}

TEST_F(AdmissionTest, AFrozenDomainWaitsForItsThawWhileFreesGoOn) {
  Set("a/b", {});
  const Caller client = Join("a/b");
  const ChargeId held = Take(client, MiB(64));
  EXPECT_TRUE(broker().FreezeDomain("a", true).ok());
  EXPECT_TRUE(Mentions(Refused(Ask(client, MiB(2))).message, {"'a' is frozen", "domain thaw a"}));
  const CallId patient = Ask(client, MiB(2), 1h);
  Advance(5s);
  Free(client, held);
  EXPECT_EQ(State(patient), "waiting");
  EXPECT_TRUE(broker().FreezeDomain("a", false).ok());
  Settle();
  EXPECT_EQ(State(patient), "granted");
}

TEST_F(AdmissionTest, TheYoungestOfADeadlockIsRefusedAfterASecond) {
  for (const Bytes idle : {Bytes(), MiB(2)}) {
    Start({GiB(8)});
    const Caller older = Join("default");
    const Caller younger = Join("default");
    Take(older, GiB(4));
    Take(younger, GiB(4) - idle);
    if (!idle.zero()) Take(Join("default"), idle);
    const CallId victim = Ask(younger, GiB(1), 1h);
    Advance(5s);
    const CallId survivor = Ask(older, GiB(1), 1h);
    Advance(999ms);
    EXPECT_EQ(State(victim), "waiting");
    Advance(200ms);
    ASSERT_EQ(State(victim), "deadlock");
    EXPECT_TRUE(Mentions(Refused(victim).message, {"pid " + std::to_string(Raw(older.process)),
                                                   "pid " + std::to_string(Raw(younger.process))}));
    Advance(5s);
    Die(younger);
    EXPECT_EQ(State(survivor), "granted");
  }
}

TEST_F(AdmissionTest, ADeadlockSparesHigherPrioritiesAndThoseWhoHoldNothingContended) {
  Set("high", {.priority = 1});
  Set("guaranteed", {.min = SizeSpec(GiB(2)), .priority = -1});
  const std::vector<Caller> clients = {Join("default"), Join("high"), Join("guaranteed"),
                                       Join("default")};
  Take(clients[0], GiB(3));
  Take(clients[1], GiB(3));
  Take(clients[2], GiB(2));
  std::vector<CallId> calls;
  calls.reserve(clients.size());
  for (const Caller client : clients) calls.push_back(Ask(client, GiB(1), 1h));
  Advance(10s);
  EXPECT_EQ(State(calls[0]), "deadlock");
  EXPECT_EQ(Device().waiters_size(), 3);
}

TEST_F(AdmissionTest, ADeadlockFirstGrantsAWaiterThatFits) {
  const Caller holder = Join("default");
  Take(holder, GiB(4));
  const CallId large = Ask(Join("default"), GiB(6), 1h);
  Advance(2s);
  const CallId behind = Ask(holder, GiB(1), 1h);
  EXPECT_EQ(State(behind), "waiting");
  Advance(1200ms);
  EXPECT_EQ(State(behind), "granted");
  Die(holder);
  EXPECT_EQ(State(large), "granted");
}

TEST_F(AdmissionTest, ABusySmallClientDoesNotKeepADeadlockAlive) {
  const Caller older = Join("default");
  const Caller younger = Join("default");
  const Caller small = Join("default");
  Take(older, MiB(3584));
  Take(younger, MiB(3584));
  Ask(older, GiB(2), 1h);
  const CallId victim = Ask(younger, GiB(2), 1h);
  CallId call = Ask(small, MiB(2), 1h);
  for (int step = 0; step < 24; ++step) {
    Advance(50ms);
    if (State(call) != "granted") continue;
    Free(small, Granted(call).id);
    call = Ask(small, MiB(2), 1h);
  }
  EXPECT_EQ(State(victim), "deadlock");
}

TEST_F(AdmissionTest, AVictimThatHasNothingToGiveUpIsPassedOverAfterTwoRefusals) {
  const Caller oldest = Join("default");
  const Caller middle = Join("default");
  const Caller youngest = Join("default");
  Take(oldest, GiB(4));
  Take(middle, GiB(3));
  Take(youngest, GiB(1));
  const CallId survivor = Ask(oldest, MiB(512), 1h);
  const CallId next_victim = Ask(middle, MiB(512), 1h);
  for (int request = 0; request < 2; ++request) {
    const CallId call = Ask(youngest, MiB(2), 1h);
    Advance(1200ms);
    EXPECT_EQ(State(call), "deadlock");
    EXPECT_EQ(State(next_victim), "waiting");
  }
  const CallId spared = Ask(youngest, MiB(2), 1h);
  Advance(1200ms);
  ASSERT_EQ(State(next_victim), "deadlock");
  Die(middle);
  EXPECT_EQ(State(survivor), "granted");
  EXPECT_EQ(State(spared), "granted");
}

TEST_F(AdmissionTest, ADeadlockInsideOneGuaranteeIsBrokenToo) {
  Set("a", Limits(GiB(4)));
  Set("b", Limits(GiB(4)));
  const Caller older = Join("a");
  const Caller younger = Join("a");
  Take(older, GiB(2));
  Take(younger, GiB(2));
  const CallId survivor = Ask(older, GiB(1), 1h);
  const CallId victim = Ask(younger, GiB(1), 1h);
  Advance(1min);
  EXPECT_EQ(State(victim), "deadlock");
  EXPECT_EQ(State(survivor), "waiting");
}

TEST_F(AdmissionTest, EachDeadlockHasItsOwnSecond) {
  std::vector<CallId> calls;
  for (const char* name : {"a", "b"}) {
    Set(name, Limits({}, GiB(2)));
    const Caller client = Join(name);
    Take(client, GiB(2));
    calls.push_back(Ask(client, GiB(1), 1h));
    Advance(900ms);
  }
  EXPECT_EQ(State(calls[0]), "deadlock");
  EXPECT_EQ(State(calls[1]), "waiting");
}

TEST_F(AdmissionTest, AJobFollowsItsDomainsPriorityUnlessItHasItsOwn) {
  Set("a", {});
  const Caller holder = Join("default");
  const ChargeId held = Take(holder, GiB(8));
  Ask(Join({.domain = "a", .job = JobSpec{.priority = 5}}), GiB(8), 1h);
  const CallId follower = Ask(Join({.domain = "a", .job = JobSpec{}}), GiB(8), 1h);
  Set("a", {.priority = 10});
  Free(holder, held);
  EXPECT_EQ(State(follower), "granted");
}

TEST_F(AdmissionTest, AReservationDoesNotQueueBehindItsOwnGrowth) {
  Take(Join("default"), GiB(6));
  const Caller program = Join("default");
  ChargeRequest grow{
      .kind = ChargeKind::kReservation, .size = MiB(2), .wait = std::chrono::minutes(1)};
  grow.target = Granted(Ask(program, grow)).id;
  grow.size = GiB(4);
  const CallId large = Ask(program, grow);
  Advance(std::chrono::seconds(30));
  grow.size = MiB(2);
  EXPECT_EQ(State(Ask(program, grow)), "granted");
  EXPECT_EQ(State(Ask(Join("default"), MiB(2), std::chrono::minutes(1))), "waiting");
  EXPECT_EQ(State(large), "waiting");
}

}  // namespace
}  // namespace mb::core
