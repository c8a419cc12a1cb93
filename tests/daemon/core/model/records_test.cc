// The figures in records, from which a reader draws what each domain held.

#include "tests/daemon/core/spill_fixture.h"

namespace mb::core {
namespace {

using Held = std::vector<Bytes>;

class RecordsTest : public BrokerTest {
 protected:
  // By the device, each ancestor and the domain itself, as the last record has it.
  Held LastHeld() {
    Held held = node().activity.back().enclosing_held;
    held.push_back(node().activity.back().held.value());
    return held;
  }
};

TEST_F(RecordsTest, ARecordStatesWhatTheDeviceAndEveryAncestorHold) {
  Set("a/b/c", {});
  Take(Join("default"), MiB(2));
  Take(Join("a"), MiB(4));
  Take(Join("a/b"), MiB(8));
  const Caller client = Join("a/b/c");
  Take(client, MiB(16));
  EXPECT_EQ(LastHeld(), (Held{MiB(30), MiB(28), MiB(24), MiB(16)}));
  Die(client);
  EXPECT_EQ(LastHeld(), (Held{MiB(14), MiB(12), MiB(8), MiB(0)}));
}

TEST_F(RecordsTest, DeferredMemoryIsRecordedAgainWhenItLeaves) {
  const Caller client = Join("default");
  const ReuseHoldId hold = *broker().BeginHold(client, {}, 0);
  Free(client, Take(client, MiB(64)));
  EXPECT_EQ(LastHeld(), (Held{MiB(64), MiB(64)}));
  ASSERT_TRUE(broker().EndHold(client, {}, hold).ok());
  EXPECT_EQ(LastHeld(), (Held{MiB(0), MiB(0)}));
  EXPECT_EQ(node().activity.back().bytes, Bytes()) << "its bytes were counted at the free";
}

TEST_F(RecordsTest, AChargeThatTheDriverFailsIsRecordedAsGone) {
  const Caller client = Join("default");
  const Caller other = Join("default");
  broker().Charge(node().NextCall(), client, {.size = MiB(2)});
  broker().Charge(node().NextCall(), other, {.size = MiB(64)});
  node().StepDevice(0);
  EXPECT_EQ(LastHeld(), (Held{MiB(66), MiB(66)}));
  node().devices[0].fail_next_create = absl::InternalError("no");
  Settle();
  EXPECT_EQ(LastHeld(), (Held{MiB(2), MiB(2)}));
}

TEST_F(RecordsTest, TimeInTheQueueAndTimeInTheDriverAreToldApart) {
  using std::chrono::seconds;
  Set("default", Limits(Bytes(), MiB(64)));
  const Caller holder = Join("default");
  Take(holder, MiB(64));
  EXPECT_EQ(node().activity.back().waited_ns, std::nullopt);

  Ask(Join("default"), MiB(2), seconds(2));
  Ask(Join("default"), MiB(4), seconds(60));
  Advance(seconds(5));
  EXPECT_EQ(node().failures.at(0).waited_ns, 2'000'000'000);
  broker().OnDeath(holder.process);
  for (const Instant later = node().Now() + seconds(1); node().StepClock(later);) continue;
  Settle();
  EXPECT_EQ(node().activity.back().waited_ns, 5'000'000'000);
  EXPECT_EQ(node().activity.back().grant_ns, 1'000'000'000);
}

class RunRecordsTest : public SpillTest {
 protected:
  // The agent's grants and frees after its first grant.
  std::vector<std::string> Changes(const Agent& agent) {
    std::vector<std::string> changes;
    for (const Event& event : node().activity) {
      const bool changed = event.kind == EventKind::kGrant || event.kind == EventKind::kFree;
      if (!changed || event.client != agent.caller.client) continue;
      changes.push_back(Name(event.kind) + " " + FormatBytes(*event.bytes) + " to " +
                        FormatBytes(*event.held));
    }
    return {changes.begin() + 1, changes.end()};
  }
  void ReturnSlack(const Agent& agent, Bytes size) {
    ASSERT_TRUE(broker().Shrink(agent.caller, {}, agent.reservation, size, Bytes(), Bytes()).ok());
  }
};

TEST_F(RunRecordsTest, ThePiecesOfASpillMakeOneFree) {
  Agent& agent = Idle(GiB(6), {.job = JobSpec{}});
  const CallId call = Borrow(Join("default"), GiB(4), kForever);
  for (int piece = 0; piece < 16; ++piece) MoveOut(agent, MiB(128));
  Answer(agent);
  ASSERT_EQ(State(call), "granted");
  Advance(std::chrono::seconds(1));
  EXPECT_EQ(Changes(agent), (std::vector<std::string>{"free 2 GiB to 4 GiB"}));
  EXPECT_EQ(node().activity.back().kind, EventKind::kGrant) << "the free comes before it";
}

TEST_F(RunRecordsTest, AProgramThatOnlyGrowsRecordsNoFree) {
  Agent& agent = Busy(GiB(1));
  ReturnSlack(agent, MiB(256));
  Use(agent, Grow(agent, MiB(1280)));
  Advance(std::chrono::seconds(1));
  EXPECT_EQ(Changes(agent), (std::vector<std::string>{"grant 1 GiB to 2 GiB"}));
}

TEST_F(RunRecordsTest, AFreeThatWasHeldBackKeepsItsPlaceAndIsNeverLost) {
  Agent& agent = Busy(GiB(4), {.job = JobSpec{}});
  ReturnSlack(agent, GiB(1));
  Advance(std::chrono::seconds(1));
  EXPECT_EQ(Changes(agent).size(), 1U);
  ReturnSlack(agent, GiB(1));
  Take(Join("default"), GiB(1));
  EXPECT_EQ(node().activity.back().kind, EventKind::kGrant);
  ReturnSlack(agent, GiB(1));
  Die(agent.caller);
  EXPECT_EQ(node().activity.back().kind, EventKind::kDeath);
  EXPECT_EQ(Changes(agent), (std::vector<std::string>{"free 1 GiB to 3 GiB", "free 1 GiB to 2 GiB",
                                                      "free 1 GiB to 1 GiB"}));
}

}  // namespace
}  // namespace mb::core
