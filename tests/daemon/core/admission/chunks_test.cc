// Growth steps: lists of chunks, backings, and requests that are only wanted if there is room.

#include "tests/daemon/core/broker_fixture.h"

namespace mb::core {
namespace {

using Sizes = std::vector<Bytes>;

class ChunksTest : public BrokerTest {
 protected:
  ChunksTest() { Set("team", Limits(Bytes(), MiB(100))); }

  static ChargeRequest Step(const Sizes& chunks, uint32_t needed, uint64_t id = 0) {
    return {.id = RequestId{id}, .count = needed, .backing = Backing::kVmm, .chunks = chunks};
  }
  const std::vector<GrantedCharge>& Charges(CallId call) {
    return std::get<Grant>(node().answers.at(call)).charges;
  }
  Sizes SizesOf(CallId call) {
    Sizes sizes;
    for (const GrantedCharge& charge : Charges(call)) sizes.push_back(charge.size);
    return sizes;
  }
};

TEST_F(ChunksTest, TheNeededChunksComeAllOrNoneAndAFailureShowsWhatWasAskedFor) {
  const Caller heap = Join("team");
  Take(heap, MiB(40));
  ChargeRequest request = Step({MiB(32), MiB(28), MiB(2)}, 3);
  EXPECT_EQ(Refused(Ask(heap, request)).failure.requested, MiB(62));
  request.size = MiB(61);
  EXPECT_EQ(Refused(Ask(heap, request)).failure.requested, MiB(61));
  request.size = MiB(70);
  EXPECT_TRUE(Mentions(Refused(Ask(heap, request)).message, {"70 MiB (62 MiB of it new)"}));
  EXPECT_EQ(Bytes(Domain("team").held_bytes()), MiB(40));

  request.count = 2;
  EXPECT_EQ(SizesOf(Ask(heap, request)), Sizes({MiB(32), MiB(28)}));
}

TEST_F(ChunksTest, TheOthersTakeAtMostHalfOfTheSpareRoomInOrder) {
  const CallId call = Ask(Join("team"), Step({MiB(20), MiB(16), MiB(16), MiB(16), MiB(2)}, 1));
  EXPECT_EQ(SizesOf(call), Sizes({MiB(20), MiB(16), MiB(16)}));
}

TEST_F(ChunksTest, ARetryAndAnUndoCoverTheWholeGrant) {
  const Caller heap = Join("team");
  const ChargeRequest request = Step({MiB(4), MiB(2), MiB(2)}, 1, /*id=*/7);
  const ChargeId last = Charges(Ask(heap, request)).at(2).id;
  EXPECT_EQ(Charges(Ask(heap, request)).at(2).id, last);
  EXPECT_EQ(Bytes(Domain("team").held_bytes()), MiB(8));
  ASSERT_TRUE(Free(heap, {.undo = RequestId{7}}).ok());
  EXPECT_EQ(Bytes(Domain("team").held_bytes()), Bytes());
}

TEST_F(ChunksTest, ThePoolServesOnlyTheExactSizeAndBackingAndGetsItBackOnAFailure) {
  const Caller heap = Join("team");
  const std::vector<GrantedCharge> old = Charges(Ask(heap, Step({MiB(4), MiB(8)}, 2)));
  const ChargeId ipc = Take(heap, MiB(2));
  ASSERT_TRUE(Free(heap, {.charges = {old[0].id, old[1].id, ipc}, .unmapped = true}).ok());

  const ChargeRequest request = Step({MiB(2), MiB(4), MiB(6)}, 3);
  node().devices[0].fail_next_create = absl::InternalError("a fault");
  EXPECT_TRUE(std::holds_alternative<absl::Status>(node().answers.at(Ask(heap, request))));
  EXPECT_EQ(Bytes(Domain("team").cached_bytes()), MiB(14));

  EXPECT_EQ(Charges(Ask(heap, request)).at(1).memory, old[0].memory);
  EXPECT_EQ(Bytes(Domain("team").cached_bytes()), MiB(10));
}

TEST_F(ChunksTest, TooManyAreRefusedEvenIfFewAreNeeded) {
  const CallId call = Ask(Join("team"), Step(Sizes(kMaxSegmentsPerRequest + 1, MiB(2)), 1));
  EXPECT_TRUE(absl::IsOutOfRange(std::get<absl::Status>(node().answers.at(call))));
}

TEST_F(ChunksTest, ARequestOnlyIfThereIsRoomTakesNoneThatAPeakNeeds) {
  const AttachRequest burster{.domain = "team", .peak = SizeSpec(MiB(80))};
  Take(Join(burster), MiB(40));
  const Caller heap = Join(burster);
  EXPECT_EQ(SizesOf(Ask(heap, {.size = MiB(40), .only_if_room = true})), Sizes());
  EXPECT_EQ(SizesOf(Ask(heap, {.size = MiB(20), .only_if_room = true})), Sizes({MiB(20)}));
}

TEST_F(ChunksTest, ARequestOnlyIfThereIsRoomDisturbsNobody) {
  const Caller holder = Join("team");
  const ChargeId held = Take(holder, MiB(80));
  ASSERT_TRUE(broker().SetOffer(holder, {.idle = true}).ok());
  const Caller heap = Join("team");
  const ChargeRequest request{
      .id = RequestId{3}, .size = MiB(40), .wait = std::chrono::hours(1), .only_if_room = true};
  const size_t records = node().activity.size();

  EXPECT_EQ(SizesOf(Ask(heap, request)), Sizes());
  EXPECT_TRUE(node().asks.empty());
  EXPECT_TRUE(node().failures.empty());
  EXPECT_EQ(node().activity.size(), records);

  Free(holder, held);
  EXPECT_EQ(SizesOf(Ask(heap, request)), Sizes({MiB(40)}));
}

}  // namespace
}  // namespace mb::core
