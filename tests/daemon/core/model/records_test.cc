// The figures in records, from which a reader draws what each domain held.

#include "tests/daemon/core/broker_fixture.h"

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

}  // namespace
}  // namespace mb::core
