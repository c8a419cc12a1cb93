// Reserving ahead, giving idle memory back, and describing a wait.

#include <array>
#include <atomic>

#include "tests/client/library/fixture.h"

namespace mb::test {
namespace {

using AheadTest = LibraryTest;

TEST_F(AheadTest, SlackIsDeclaredWithEachChangeAndLeftOutOfWhatIsUsed) {
  const Client client = Connect();
  const Client sibling = Connect();
  const auto used = [&] { return sibling.GetUsage().domain_used_bytes; };
  const membroker::Reservation reservation = client.ReserveEmpty();
  EXPECT_EQ(reservation.GrowAhead(2_MiB, {.preferred = 64_MiB}), 64_MiB);
  EXPECT_EQ(used(), 2_MiB);
  reservation.SetSlack(40_MiB);
  EXPECT_EQ(used(), 24_MiB);
  EXPECT_EQ(reservation.GrowAhead(10_MiB, {.slack = 4_MiB}), 10_MiB);
  EXPECT_EQ(used(), 70_MiB);
  reservation.Shrink(20_MiB, 6_MiB);
  EXPECT_EQ(used(), 48_MiB);
  EXPECT_EQ(reservation.size(), 54_MiB);
  EXPECT_EQ(Held(), 54_MiB);
}

TEST_F(AheadTest, TheIdleCallbackComesBeforeThePressureCallback) {
  const Client holder = Connect();
  const membroker::Reservation reservation = holder.Reserve(1_GiB);
  std::atomic<bool> pressed = false;
  holder.OnPressure([&](const membroker::Pressure&) { pressed = true; });
  holder.OnIdlePressure([&](const membroker::Pressure& idle) { reservation.Shrink(idle.bytes); });
  const Buffer buffer = Connect().Allocate(256_MiB, {.wait = kPatience});
  holder.OnIdlePressure(nullptr);
  holder.OnPressure(nullptr);
  EXPECT_EQ(reservation.size(), 768_MiB);
  EXPECT_FALSE(pressed);
}

TEST_F(AheadTest, ADebtStandsUntilReliefAndTheWaiterCanSayWhy) {
  std::atomic<uint64_t> owed = 0;
  const Client holder = Connect();
  const membroker::Reservation reservation = holder.Reserve(1_GiB);
  holder.OnIdlePressure([&](const membroker::Pressure& idle) { owed = idle.bytes; });
  const Client waiter = Connect();
  EXPECT_EQ(waiter.DescribeWait(), "");

  std::future<Buffer> buffer = AllocateInBackground(waiter, 256_MiB);
  ASSERT_TRUE(Eventually([&] { return owed == 256_MiB; }));
  EXPECT_TRUE(Mentions(waiter.DescribeWait(),
                       "256 MiB on device 0: the 1 GiB max of 'capped' is short by 256 MiB"));
  std::array<char, 8> cut{};
  EXPECT_EQ(membroker_client_describe_wait(waiter.get(), cut.data(), cut.size()), MEMBROKER_OK);
  EXPECT_STREQ(cut.data(), "256 MiB");

  reservation.Shrink(256_MiB);
  EXPECT_EQ(buffer.get().size(), 256_MiB);
  EXPECT_TRUE(Eventually([&] { return owed == 0; }));
}

}  // namespace
}  // namespace mb::test
