// Reclaim, memory outside the broker, and explanations.

#include <malloc.h>

#include "absl/strings/str_join.h"
#include "tests/daemon/core/broker_fixture.h"

namespace mb::core {
namespace {

using namespace std::chrono_literals;

class ReclaimTest : public BrokerTest {
 protected:
  struct Holder {
    Caller caller;
    std::vector<ChargeId> gibibytes;
  };

  Holder Hold(const std::string& domain, int gibibytes, Offer offer = {.idle = true}) {
    Holder holder{Join(domain)};
    EXPECT_TRUE(broker().SetOffer(holder.caller, offer).ok());
    for (int i = 0; i < gibibytes; ++i) holder.gibibytes.push_back(Take(holder.caller, GiB(1)));
    Advance(1ms);
    return holder;
  }

  std::vector<Pressure>& Asks(const Holder& holder) { return node().asks[holder.caller.client]; }

  void Give(Holder& holder, int gibibytes) {
    for (int i = 0; i < gibibytes; ++i) {
      Free(holder.caller, holder.gibibytes.back());
      holder.gibibytes.pop_back();
    }
  }

  void Answer(Holder& holder, int gibibytes) {
    const AskId ask = Asks(holder).back().ask;
    Give(holder, gibibytes);
    EXPECT_TRUE(broker().AnswerPressure(holder.caller, ask).ok());
    Settle();
  }

  std::string Why(const Subject& subject, std::optional<uint32_t> uid = std::nullopt) {
    const absl::StatusOr<Explanation> why = broker().Explain(subject, uid);
    return why.ok() ? absl::StrJoin(why->lines, "\n") : why.status().ToString();
  }

  // An 8 GiB GPU whose samples report `outside`.
  void StartGpu(const DeviceSample& outside, Bytes context = {}) {
    Start({.devices = {{"GPU-0", GiB(8), GiB(8), context, true}}});
    node().devices[0].outside = outside;
    broker().OnSample(0, outside, false);
  }
};

TEST_F(ReclaimTest, ThePoolGoesFirstAndOnlyAsFarAsNeeded) {
  Set("other", {});
  const Caller other = Join("other");
  const ChargeId small = Take(other, MiB(64));
  Free(other, Take(other, MiB(256)));
  Free(other, small);
  const Holder heap = Hold("default", 7);
  Take(Join("default"), MiB(900));
  EXPECT_EQ(Bytes(Device().cached_bytes()), MiB(64));
  EXPECT_TRUE(Asks(heap).empty());
}

TEST_F(ReclaimTest, AClientThatIsAskedForAPartHearsOfTheWholeShortfall) {
  const Holder first = Hold("default", 3);
  const Holder second = Hold("default", 5);
  Ask(Join("default"), GiB(4), 1min);
  ASSERT_EQ(Asks(second).size(), 1);
  EXPECT_EQ(Asks(second)[0].bytes, GiB(1));
  EXPECT_EQ(Asks(second)[0].shortfall, GiB(4));
}

TEST_F(ReclaimTest, AsksAsFewAsCoverTheShortfallLowestPriorityAndLongestIdleFirst) {
  Set("high", {.priority = 1});
  Holder high = Hold("high", 2);
  Holder longest = Hold("default", 2);
  Holder next = Hold("default", 2);
  Holder busiest = Hold("default", 2);
  const CallId call = Ask(Join("default"), GiB(3));
  EXPECT_EQ(Asks(longest).at(0).bytes, GiB(2));
  EXPECT_EQ(Asks(next).at(0).bytes, GiB(1));
  EXPECT_TRUE(Asks(busiest).empty());

  Answer(longest, 1);
  EXPECT_EQ(Asks(busiest).at(0).bytes, GiB(1));
  Answer(next, 1);
  EXPECT_EQ(State(call), "waiting");
  Answer(busiest, 1);
  EXPECT_EQ(State(call), "granted");
  EXPECT_TRUE(Asks(high).empty());
  EXPECT_EQ(node().reliefs[longest.caller.client], 1);
}

TEST_F(ReclaimTest, CallbacksComeOnlyAfterAllIdleMemory) {
  Set("low", {.priority = -1});
  Holder cache = Hold("low", 4, {.idle = true, .callback = true});
  Holder heap = Hold("default", 4);
  const CallId call = Ask(Join("default"), GiB(2));
  Answer(cache, 0);
  EXPECT_EQ(Asks(cache).size(), 1);
  Answer(heap, 1);
  EXPECT_EQ(Asks(cache).at(1).kind, PressureKind::kCallback);
  EXPECT_EQ(Asks(cache).at(1).bytes, GiB(1));
  Answer(cache, 1);
  EXPECT_EQ(State(call), "granted");
}

TEST_F(ReclaimTest, NobodyIsAskedToGoBelowTheirMinExceptForTheirOwnDomain) {
  Set("a", Limits(GiB(3)));
  Holder one = Hold("a", 2);
  Holder two = Hold("a", 2);
  Hold("default", 4, {});
  const CallId outsider = Ask(Join("default"), GiB(3));
  EXPECT_EQ(Asks(one).at(0).bytes, GiB(1));
  EXPECT_TRUE(Asks(two).empty());
  Answer(one, 1);
  EXPECT_EQ(State(outsider), "no_room");
  EXPECT_TRUE(Asks(two).empty());

  const CallId insider = Ask(Join("a"), GiB(2));
  Answer(one, 1);
  EXPECT_EQ(State(insider), "granted");
}

TEST_F(ReclaimTest, AGuaranteeGivesOnlyWhatItsOwnWaitersWant) {
  Set("a", Limits(GiB(4)));
  const Holder cache = Hold("a", 4, {.callback = true});
  Hold("default", 4, {});
  Ask(Join("default"), GiB(3), 1h);
  Ask(Join("a"), MiB(2), 1h);
  EXPECT_EQ(Asks(cache).at(0).bytes, MiB(2));
}

TEST_F(ReclaimTest, ACallbackThatAnsweredShortIsAskedAgainForALaterRequest) {
  Set("a", Limits({}, GiB(1)));
  Hold("a", 1, {});
  Ask(Join("a"), GiB(1), 24h);
  Holder cache = Hold("default", 7, {.callback = true});
  Ask(Join("default"), GiB(1));
  Answer(cache, 0);
  Advance(1h);
  const CallId later = Ask(Join("default"), MiB(2));
  Answer(cache, 1);
  EXPECT_EQ(State(later), "granted");
}

TEST_F(ReclaimTest, ACallbackIsNeverAskedOnAccountOfAPeak) {
  const Holder cache = Hold("default", 3, {.callback = true});
  Take(Join({.peak = SizeSpec(GiB(5))}), GiB(2));
  EXPECT_EQ(State(Ask(Join({.peak = SizeSpec(GiB(6))}), GiB(1), 1h)), "waiting");
  Ask(Join("default"), GiB(3) + MiB(2));
  EXPECT_EQ(Asks(cache).at(0).bytes, MiB(2));
}

TEST_F(ReclaimTest, ASilentClientIsPassedOverAndCostsLaterRequestsNothing) {
  Holder stopped = Hold("default", 4);
  Holder awake = Hold("default", 4);
  const Caller client = Join("default");
  const CallId first = Ask(client, GiB(1));
  Advance(249ms);
  EXPECT_TRUE(Asks(awake).empty());
  Advance(1ms);
  Answer(awake, 0);
  Advance(749ms);
  EXPECT_EQ(State(first), "waiting");
  Advance(1ms);
  EXPECT_EQ(State(first), "no_room");

  const CallId second = Ask(client, GiB(1));
  Answer(awake, 1);
  EXPECT_EQ(State(second), "granted");
  EXPECT_EQ(Asks(stopped).size(), 1);
}

TEST_F(ReclaimTest, AClientThatStaysSilentForHoursKeepsItsMemory) {
  Holder stopped = Hold("default", 4, {.idle = true, .callback = true});
  const CallId large = Ask(Join("default"), GiB(6), 1h);
  Advance(2h);
  EXPECT_EQ(State(large), "no_room");
  EXPECT_EQ(Bytes(Device().held_bytes()), GiB(4));
  EXPECT_EQ(node().devices[0].backed, GiB(4));

  Take(Join("default"), GiB(4));
  Give(stopped, 4);
  EXPECT_EQ(Bytes(Device().held_bytes()), GiB(4));
}

TEST_F(ReclaimTest, AClientThatAnswersShortGoesOnOwingAndIsNotPolled) {
  Holder heap = Hold("default", 8);
  const CallId small = Ask(Join("default"), GiB(1), 1h);
  Answer(heap, 0);
  const CallId large = Ask(Join("default"), GiB(3), 1h);
  Advance(10min);
  EXPECT_EQ(Asks(heap).size(), 1);
  Give(heap, 1);
  EXPECT_EQ(State(small), "granted");
  EXPECT_EQ(Asks(heap).at(1).bytes, GiB(3));
  Answer(heap, 3);
  EXPECT_EQ(State(large), "granted");
}

TEST_F(ReclaimTest, MemoryOutsideTheBrokerShrinksTheRoom) {
  StartGpu({GiB(5), {{77, GiB(5)}}});
  Set("a", Limits({}, GiB(6)));
  const Caller client = Join("a");
  const Refusal refusal = Refused(Ask(client, GiB(4)));
  EXPECT_EQ(refusal.failure.source, FailureSource::kPhysical);
  EXPECT_TRUE(Mentions(refusal.message, {"5 GiB is used outside the broker"}));
  EXPECT_TRUE(Mentions(Why({}), {"5 GiB outside the broker (pid 77"}));
  EXPECT_EQ(Bytes(Device().unmanaged_bytes()), GiB(5));
  EXPECT_EQ(Bytes(Device().free_bytes()), GiB(3));
  EXPECT_EQ(node().devices[0].calls, 0);

  node().devices[0].outside = {};
  EXPECT_EQ(State(Ask(client, GiB(4))), "granted");
}

TEST_F(ReclaimTest, AWaitForAnOutsideProgramIsNoDeadlockAndHoldsNobodyBack) {
  StartGpu({GiB(5)});
  const Holder holder = Hold("default", 1, {.callback = true});
  const CallId large = Ask(holder.caller, GiB(4), 1h);
  Advance(1min);
  Take(Join("default"), MiB(2));
  EXPECT_TRUE(Asks(holder).empty());
  node().devices[0].outside = {};
  broker().OnSample(0, DeviceSample{}, false);
  Settle();
  EXPECT_EQ(State(large), "granted");
}

TEST_F(ReclaimTest, ANewcomersFirstLookAtTheDeviceStartsASample) {
  StartGpu({GiB(7)});
  const Caller newcomer = Join("default");
  Advance(1s);
  node().devices[0].outside = {};
  EXPECT_EQ(broker().GetUsage(newcomer, 0)->free, GiB(1));
  Settle();
  EXPECT_EQ(broker().GetUsage(newcomer, 0)->free, GiB(8));
}

TEST_F(ReclaimTest, NoContextIsKeptForTheJobsOfAProcessThatHasOne) {
  StartGpu({}, MiB(640));
  const Peer peer = NewPeer();
  Take({peer.process, broker().Attach(peer, {})->client}, MiB(2));
  EXPECT_TRUE(broker().Attach(peer, {.job = JobSpec{.min = SizeSpec(MiB(16))}}).ok());
  EXPECT_EQ(Bytes(Device().capacity_bytes()), GiB(8));
}

TEST_F(ReclaimTest, PoolsLeaveRoomForAContextThatNoSampleHasShownYet) {
  StartGpu({}, MiB(640));
  const Caller client = Join("default");
  Free(client, Take(client, MiB(64)));
  Take(client, MiB(7424));
  EXPECT_EQ(Bytes(Domain("default").pool().cached_bytes()), MiB(64));
  Take(client, MiB(256));
  EXPECT_EQ(Bytes(Domain("default").pool().cached_bytes()), Bytes());
}

TEST_F(ReclaimTest, AReservationIsNotCountedAgainAsUnmanaged) {
  StartGpu({}, MiB(512));
  const Caller client = Join("default");
  const auto pid = static_cast<uint32_t>(Raw(client.process));
  Ask(client, {.kind = ChargeKind::kReservation, .size = GiB(4)});
  broker().OnSample(0, DeviceSample{MiB(2560), {{pid, MiB(1536)}, {77, GiB(1)}}}, false);
  EXPECT_EQ(Bytes(Device().unmanaged_bytes()), MiB(1536));
}

TEST_F(ReclaimTest, WhatIsAllocatedDuringASampleDoesNotHideAContext) {
  StartGpu({}, MiB(512));
  const Caller client = Join("default");
  Ask(client, {.kind = ChargeKind::kReservation, .size = GiB(4)});
  const DeviceSample torn{MiB(768), {{static_cast<uint32_t>(Raw(client.process)), GiB(3)}}};
  broker().OnSample(0, torn, false);
  EXPECT_EQ(Bytes(Device().unmanaged_bytes()), MiB(512));
}

TEST_F(ReclaimTest, TheCapacityDoesNotFallAsAJobWithAPeakBeginsToAllocate) {
  StartGpu({}, MiB(640));
  Peer run = NewPeer();
  run.command = "membroker run";
  const Caller client{run.process,
                      broker().Attach(run, {.job = JobSpec{.peak = SizeSpec(GiB(6))}})->client};
  Ask(client, {.kind = ChargeKind::kReservation, .size = GiB(4)});
  for (const Bytes used : {MiB(518), MiB(518) + GiB(4)}) {
    broker().OnSample(0, DeviceSample{used, {{static_cast<uint32_t>(Raw(client.process)), used}}},
                      false);
    EXPECT_EQ(Bytes(Device().capacity_bytes()), GiB(8) - MiB(640));
  }
}

TEST_F(ReclaimTest, OnlyARequestWithinAPeakWaitsForTheEndOfAnotherJobsContext) {
  for (const bool declared : {true, false}) {
    StartGpu({}, MiB(640));
    const AttachRequest request{
        .job = JobSpec{.peak = declared ? std::optional(SizeSpec(GiB(6))) : std::nullopt}};
    const Caller first = Join(request);
    const Caller second = Join(request);
    const Caller small = Join({.job = JobSpec{}});
    Take(small, MiB(2));
    Take(first, GiB(5));
    Take(second, MiB(1536));
    broker().OnSample(0, node().devices[0].outside = {MiB(640)}, false);

    const CallId other = Ask(second, GiB(1), 1h);
    const CallId nearest = Ask(first, GiB(1), 1h);
    Advance(5s);
    EXPECT_EQ(State(other), declared ? "waiting" : "deadlock");
    EXPECT_EQ(State(nearest), "waiting");
  }
}

TEST_F(ReclaimTest, WhatIsFreedDuringASampleIsNotTakenForAStrangersMemory) {
  StartGpu({}, MiB(512));
  const Caller client = Join("default");
  Ask(client, {.kind = ChargeKind::kReservation, .size = GiB(4)});
  const DeviceSample torn{MiB(4608), {{static_cast<uint32_t>(Raw(client.process)), MiB(1536)}}};
  broker().OnSample(0, torn, false);
  EXPECT_EQ(Bytes(Device().unmanaged_bytes()), MiB(512));
  broker().OnSample(0, torn, false);
  EXPECT_EQ(Bytes(Device().unmanaged_bytes()), MiB(3584));
}

TEST_F(ReclaimTest, WaitersThatHaveTimeShareOneSampleASecond) {
  StartGpu({GiB(1)});
  Take(Join("default"), GiB(6));
  const Caller client = Join("default");
  Take(client, MiB(2));
  const auto samples = [&](Duration wait) {
    broker().Charge(node().NextCall(), client, {.size = GiB(2), .wait = wait});
    const bool wanted = node().devices[0].sample_wanted;
    Settle();
    return wanted;
  };
  EXPECT_FALSE(samples(1h));
  EXPECT_TRUE(samples(0s));
  Advance(1s);
  EXPECT_TRUE(samples(1h));
}

TEST_F(ReclaimTest, AContextIsKeptForEachGuaranteedDomainWithNoProcessYet) {
  StartGpu({}, MiB(640));
  Set("p", Limits(GiB(2)));
  Set("p/a", Limits(GiB(1)));
  Set("b", Limits(GiB(1)));
  EXPECT_EQ(Bytes(Device().capacity_bytes()), GiB(8) - MiB(1280));
  Take(Join("p/a"), MiB(2));
  EXPECT_EQ(Bytes(Device().capacity_bytes()), GiB(8) - MiB(640));
}

TEST_F(ReclaimTest, TheContextOfANewProcessCountsBeforeASampleShowsIt) {
  StartGpu({}, MiB(640));
  const Caller client = Join("default");
  const CallId call = node().NextCall();
  node().devices[0].outside.used = MiB(512);
  broker().Charge(call, client, {.kind = ChargeKind::kReservation, .size = GiB(8) - MiB(256)});
  EXPECT_EQ(Bytes(Device().capacity_bytes()), GiB(8) - MiB(640));
  Settle();
  EXPECT_EQ(State(call), "no_room");
  EXPECT_EQ(Bytes(Device().capacity_bytes()), GiB(8) - MiB(512));
}

TEST_F(ReclaimTest, ADriverThatIsOutOfMemoryIsAReasonToWait) {
  node().devices[0].outside.used = GiB(7);
  const Caller client = Join("default");
  const Refusal refusal = Refused(Ask(client, GiB(2)));
  EXPECT_EQ(refusal.failure.reason, FailureReason::kDriver);
  const CallId patient = Ask(client, GiB(2), 1h);
  Advance(10s);
  EXPECT_EQ(Bytes(Device().held_bytes()), Bytes());
  node().devices[0].outside.used = Bytes();
  Advance(1s);
  EXPECT_EQ(State(patient), "granted");
}

TEST_F(ReclaimTest, AReservationThatTheDriverRefusedStartsReclaimWithoutASample) {
  Holder heap = Hold("default", 2);
  const Caller client = Join("default");
  const CallId call =
      Ask(client,
          {.kind = ChargeKind::kReservation, .size = GiB(1), .wait = 1h, .driver_refused = true});
  EXPECT_EQ(State(call), "waiting");
  ASSERT_EQ(Asks(heap).size(), 1U);
  Answer(heap, 1);
  EXPECT_EQ(State(call), "granted");
  EXPECT_EQ(node().devices[0].backed, GiB(1)) << "what was given must reach the driver, not a pool";
}

TEST_F(ReclaimTest, WhatIsGivenForADriverThatIsFullDoesNotStayInAPool) {
  const Caller holder = Join("default");
  const ChargeId small = Take(holder, MiB(64));
  const CallId call =
      Ask(Join("default"),
          {.kind = ChargeKind::kReservation, .size = MiB(64), .wait = 1h, .driver_refused = true});
  Free(holder, small);
  EXPECT_EQ(State(call), "granted");
  EXPECT_EQ(node().devices[0].backed, Bytes());
}

TEST_F(ReclaimTest, AReservationWaitsForTheDriverToTakeBackTheRoomThatItGets) {
  const Caller client = Join("default");
  Free(client, Take(client, MiB(256)));
  const CallId call = node().NextCall();
  broker().Charge(call, client, {.kind = ChargeKind::kReservation, .size = GiB(8)});
  EXPECT_EQ(State(call), "waiting");
  Settle();
  EXPECT_EQ(State(call), "granted");
  EXPECT_EQ(node().devices[0].backed, Bytes());
}

TEST_F(ReclaimTest, WhyExplainsAWaitAndOutlivesTheProcesses) {
  Set("a", Limits({}, GiB(4)));
  Holder heap = Hold("a", 4);
  const Caller client = Join("a", 5);
  const auto pid = static_cast<uint32_t>(Raw(client.process));
  EXPECT_TRUE(Mentions(Why(pid), {"NOT_FOUND"}));
  Ask(client, GiB(3), 10s);
  Answer(heap, 1);
  Advance(2s);
  EXPECT_EQ(Why(pid),
            "user5's pid 102 (job102) in 'a' has waited 2 s for 3 GiB on device 0.\n"
            "Why: the 4 GiB max of 'a' is short by 2 GiB, and user0's pid 101 holds 3 GiB.\n"
            "Taken now:\n"
            "  3 GiB by user0's pid 101 (job101) in 'a'\n"
            "Asked to give back:\n"
            "  pid 101 in 'a' for 3 GiB of idle memory: it gave 1 GiB\n"
            "What to do: ask an operator for `membroker domain set a --max SIZE` (at least 6GiB, "
            "and more if the program goes on growing).");
  Advance(8s);
  Die(client);
  Die(heap.caller);
  Advance(1min);
  EXPECT_TRUE(
      Mentions(Why(std::string("a")), {"was refused 3 GiB", "1m 0s ago", "waiting 10 s",
                                       "3 GiB by user0's pid 101 (job101)", "it gave 1 GiB"}));
  EXPECT_TRUE(Mentions(Why({}, 5), {"3 GiB by user0's pid 101 in 'a'"}));
  EXPECT_TRUE(Mentions(Why({}, 6), {"NOT_FOUND"}));
}

TEST_F(ReclaimTest, WhyNamesTheLatestAsksAndCountsAll) {
  Set("a", Limits({}, GiB(7)));
  std::vector<Holder> heaps(7);
  for (Holder& heap : heaps) heap = Hold("a", 1);
  const Caller client = Join("a");
  Ask(client, GiB(7), 10s);
  for (size_t index = 0; index < heaps.size(); ++index) Answer(heaps[index], index == 0 ? 1 : 0);
  Advance(10s);
  const std::string why = Why(static_cast<uint32_t>(Raw(client.process)));
  EXPECT_TRUE(Mentions(why, {"was refused", "(the last 5 of 7):\n  pid 103 ", "pid 107 "}));
  EXPECT_FALSE(Mentions(why, {"it gave"}));
}

TEST_F(ReclaimTest, RefusalsAreKeptSmallHoweverManyWereAskedAndOnlyTheLatest) {
  if (mallinfo2().uordblks == 0) GTEST_SKIP() << "a sanitizer has replaced malloc";
  Set("a", Limits({}, MiB(128)));
  std::vector<Holder> holders(64);
  for (Holder& holder : holders) {
    holder = Hold("a", 0);
    Take(holder.caller, MiB(2));
  }
  const auto growth_over = [&](size_t refusals) {
    const auto before = static_cast<int64_t>(mallinfo2().uordblks);
    for (size_t i = 0; i < refusals; ++i) {
      const Caller client = Join("a");
      Ask(client, MiB(128));
      for (Holder& holder : holders) Answer(holder, 0);
      Advance(1s);
      Die(client);
      node().Forget();
    }
    return static_cast<int64_t>(mallinfo2().uordblks) - before;
  };
  growth_over(1);
  EXPECT_LT(growth_over(1024), 3 << 20);
  EXPECT_LT(growth_over(256), 16 << 10);
  EXPECT_TRUE(Mentions(Why(std::string("a")), {"was refused", "of 64)"}));
}

TEST_F(ReclaimTest, EvictRecordsWhoDidItAndEndsNothingItself) {
  Set("a/b", {});
  const Holder holder = Hold("a/b", 1);
  const Peer actor = NewPeer();
  EXPECT_EQ(*broker().Evict(std::string("a"), actor), std::vector{holder.caller.process});
  EXPECT_EQ(node().activity.back().kind, EventKind::kEviction);
  EXPECT_EQ(node().activity.back().actor_pid, actor.pid);
  EXPECT_EQ(Bytes(Device().held_bytes()), GiB(1));
  EXPECT_TRUE(absl::IsNotFound(broker().Evict(uint32_t{1}, actor).status()));
}

}  // namespace
}  // namespace mb::core
