// What only a heap on the vmm backing does.

#include <random>
#include <vector>

#include "client/heap/addresses/address_budget.h"
#include "tests/client/heap/heap_fixture.h"

namespace mb::heap {
namespace {

using absl::StatusCode;
using test::Address;
using Work = test::FakeStreamBackend::Work;

class ChunkTest : public test::HeapFixture {
 protected:
  ChunkTest() : HeapFixture(Backing::kVmm) {}

  // Fills a cap of 64 MiB with blocks of 8 MiB.
  std::vector<void*> FillTheCap() {
    source_->cap = MiB(64);
    std::vector<void*> blocks(8);
    for (void*& block : blocks) block = Allocate(member_, MiB(8));
    return blocks;
  }

  // Fails the test if any of the block is unmapped before `work` has finished.
  void Guard(void* block, Bytes size, Work work) {
    source_->on_unmap = [=, this](Range range) {
      const bool overlaps =
          range.address < Address(block) + size.count() && Address(block) < range.end();
      EXPECT_TRUE(!overlaps || stream_backend_->Finished(work));
    };
  }

  const Member member_ = Attach(a_);
};

TEST_F(ChunkTest, ChunksAreSmallOnlyUnderACap) {
  Free(Allocate(member_, GiB(1)), a_);
  EXPECT_EQ(heap_->Report().segments, 32);
  TrimAll();
  source_->cap = MiB(1100);
  Allocate(member_, GiB(1));
  EXPECT_EQ(heap_->Report().segments, 512);
}

TEST_F(ChunkTest, ChunksGrowWithTheSquareRootOfTheLiveBytes) {
  Free(Allocate(member_, MiB(64)), a_);
  EXPECT_EQ(heap_->Report().segments, 8);
  TrimAll();
  Allocate(member_, GiB(4));
  EXPECT_EQ(heap_->Report().segments, 64);
}

TEST_F(ChunkTest, AGrowthStepExtendsTheFreeBytesAtTheEndInOneRequest) {
  void* first = Allocate(member_, MiB(40));
  EXPECT_EQ(Address(Allocate(member_, MiB(232))), Address(first) + MiB(40).count());
  EXPECT_EQ(source_->held(), MiB(272));
  EXPECT_EQ(heap_->source_calls().growths, 2);
  EXPECT_EQ(stream_backend_->counts().records, 0);
}

TEST_F(ChunkTest, LargeBlocksPinAtMostOneChunkEachWhateverIsReclaimedMeanwhile) {
  const auto heap = std::make_shared<Heap>(HeapSettings{.source = source_,
                                                        .stream_backend = stream_backend_,
                                                        .parked = queue_,
                                                        .address_range = GiB(320)});
  const Member member = Must(Member::Open(heap, a_, {}));
  std::mt19937 random(1);
  source_->busy = [&] { return random() % 2 == 0; };
  for (int round = 0; round < 40; ++round) {
    const Bytes size = MiB(round % 2 == 0 ? 3378 : 512 + 2 * (random() % 2000));
    source_->cap = (size + std::min(MiB(64), Bytes(size.count() / 48))) * 8;
    for (int burst = 0; burst < 4; ++burst) {
      std::vector<void*> blocks(8);
      for (void*& block : blocks) {
        if (random() % 4 == 0) heap->Trim(size * (random() % 8), true);
        block = Allocate(member, size);
      }
      for (void* block : blocks) ASSERT_EQ(heap->Free(block, a_), absl::OkStatus());
      heap->Trim(MiB(random() % (size.count() >> 17)), true);
    }
    heap->Trim(Bytes::Unlimited(), true);
  }
  heap->Close();
}

TEST_F(ChunkTest, TheEndOfTheRangeServesOnlyWhatNoOtherBlockCan) {
  void* hole = Allocate(member_, MiB(40));
  Allocate(member_, MiB(20));
  Free(hole, a_);
  EXPECT_EQ(Allocate(member_, MiB(4)), hole) << "although the 4 MiB at the end fit better";
}

TEST_F(ChunkTest, StreamsThatGrowInTurnEachKeepOneRun) {
  const Member other = Attach(b_);
  const uintptr_t first = Address(Allocate(member_, MiB(100)));
  const uintptr_t second = Address(Allocate(other, MiB(100)));
  EXPECT_EQ(Address(Allocate(member_, MiB(100))), first + MiB(100).count());
  EXPECT_EQ(Address(Allocate(other, MiB(100))), second + MiB(100).count());
}

TEST_F(ChunkTest, AnotherStreamTakesOnlyWhatItNeedsOfALargeFreeBlock) {
  const Member other = Attach(b_);
  Free(Allocate(member_, MiB(256)), a_);
  Allocate(other, MiB(8));
  EXPECT_NE(member_.TryAllocate(MiB(248).count()), nullptr);
  EXPECT_EQ(source_->held(), MiB(256));
}

TEST_F(ChunkTest, FreeBytesThatVanishDuringAGrowthAreMadeUpFor) {
  Allocate(member_, MiB(4));
  source_->before_adopt = [&] { member_.TryAllocate(MiB(60).count()); };
  void* block = Allocate(member_, MiB(200));
  EXPECT_TRUE(source_->Covers(Address(block), MiB(200).count()));
}

TEST_F(ChunkTest, AtACapAnotherStreamsScatteredChunksMoveTogetherBehindTheirFence) {
  const std::vector<void*> blocks = FillTheCap();
  Work work;
  for (const int i : {0, 2, 4, 6}) work = FreeBusy(blocks[i], a_);
  Guard(blocks[0], MiB(64), work);

  void* large = Allocate(b_, MiB(32));
  EXPECT_TRUE(source_->Covers(Address(large), MiB(32).count()));
  for (const int i : {1, 3, 5, 7}) EXPECT_TRUE(source_->Covers(Address(blocks[i]), MiB(8).count()));
  EXPECT_EQ(heap_->source_calls().moves, 1);
  EXPECT_EQ(heap_->source_calls().growths, 1);
  EXPECT_EQ(heap_->source_calls().releases, 0);
}

TEST_F(ChunkTest, AtACapASmallBlockGetsAChunkOfItsOwnRatherThanPinALargeBlocks) {
  source_->cap = MiB(64);
  void* large = Allocate(member_, MiB(31));
  Allocate(member_, KiB(1));
  Free(large, a_);
  EXPECT_EQ(heap_->source_calls().moves, 1);
  Allocate(member_, MiB(62));
}

TEST_F(ChunkTest, PressureTakesIdleChunksFromTheMiddleOnceTheirWorkHasFinished) {
  const std::vector<void*> blocks = FillTheCap();
  Guard(blocks[3], MiB(8), FreeBusy(blocks[3], a_));
  EXPECT_EQ(TrimAll(/*wait=*/false), Bytes());
  stream_backend_->Finish(a_);
  EXPECT_EQ(TrimAll(/*wait=*/false), MiB(8));
  EXPECT_FALSE(source_->Covers(Address(blocks[3]), 1));
}

TEST_F(ChunkTest, AChunkThatAGraphMayUseNeverMoves) {
  source_->cap = MiB(64);
  ASSERT_EQ(member_.BeginCapture(), absl::OkStatus());
  stream::Graph graph = stream_backend_->BeginCapture(a_);
  void* temporary = Allocate(member_, MiB(32));
  Free(temporary, a_);
  stream_backend_->EndCapture(a_);
  ASSERT_EQ(member_.EndCapture(graph), absl::OkStatus());

  EXPECT_EQ(member_.Allocate(MiB(34).count()).status().code(), StatusCode::kResourceExhausted);
  EXPECT_TRUE(source_->Covers(Address(temporary), MiB(32).count()));
  stream_backend_->DestroyGraph(graph);
  queue_.Drain();
  Allocate(member_, MiB(64));
}

TEST_F(ChunkTest, ChunksMoveDuringACapture) {
  const std::vector<void*> blocks = FillTheCap();
  for (const int i : {0, 2, 4}) FreeBusy(blocks[i], a_);
  ASSERT_EQ(member_.BeginCapture(), absl::OkStatus());
  stream_backend_->BeginCapture(a_);
  Allocate(member_, MiB(24));
  stream_backend_->EndCapture(a_);
  ASSERT_EQ(member_.EndCapture(nullptr), absl::OkStatus());
  EXPECT_EQ(heap_->source_calls().moves, 1);
}

TEST_F(ChunkTest, AnEmptyHeapServesACapThatIsNoMultipleOfItsChunks) {
  source_->cap = GiB(20) + MiB(2);
  Free(Allocate(member_, KiB(1)), a_);
  Free(Allocate(member_, GiB(3)), a_);
  Allocate(member_, source_->cap);
}

TEST_F(ChunkTest, ALongLifeAtACapUsesAFewRangesAndGivesThemUp) {
  source_->cap = GiB(3);
  std::vector<void*> pins;
  size_t most_ranges = 0;
  for (int i = 0; i < 200; ++i) {
    void* large = Allocate(member_, MiB(2000 + 2 * i));
    pins.push_back(Allocate(member_, MiB(2)));
    Free(large, a_);
    if (pins.size() > 8) Free(pins[pins.size() - 9], a_);
    if (i % 3 == 0) TrimAll();
    most_ranges = std::max(most_ranges, source_->ranges());
  }
  EXPECT_GT(most_ranges, 1);
  EXPECT_LE(most_ranges, 10);
  for (size_t i = pins.size() - 8; i < pins.size(); ++i) Free(pins[i], a_);
  TrimAll();
  EXPECT_EQ(source_->ranges(), 1);
}

TEST_F(ChunkTest, ItMakesDoWithFewerAddressesThanItWouldLike) {
  source_->largest_range = MiB(300);
  Allocate(member_, MiB(200));
  Allocate(member_, MiB(280));
  const Bytes held = source_->held();
  EXPECT_EQ(member_.Allocate(MiB(400).count()).status().code(), StatusCode::kInternal);
  EXPECT_EQ(source_->held(), held);
}

TEST_F(ChunkTest, ItLeavesTheLastAddressesToTheProgram) {
  source_->largest_range = GiB(3);
  Allocate(member_, KiB(1));
  EXPECT_LT(source_->addresses(), MiB(100));
}

TEST_F(ChunkTest, AThousandHeapsShareABudgetOfAddressesAndReturnIt) {
  const auto open = [&] {
    auto heap =
        std::make_shared<Heap>(HeapSettings{.source = source_,
                                            .stream_backend = stream::StreamBackend::ForHost(),
                                            .parked = queue_,
                                            .release_blocks = false,
                                            .address_range = GiB(320)});
    Must(heap->Allocate(1, a_));
    return heap;
  };
  const Bytes share = AddressBudget::OfProcess().NextRangeAllowance(Bytes::Unlimited());
  std::vector<std::shared_ptr<Heap>> heaps(1000);
  std::generate(heaps.begin(), heaps.end(), open);
  EXPECT_LT(source_->addresses(), GiB(16384 + 100));

  const size_t ranges = source_->ranges();
  for (int i = 0; i < 1000; ++i) Must(heaps.back()->Allocate(MiB(20).count(), a_));
  EXPECT_LT(source_->ranges() - ranges, 30) << "the last heap grows in ever larger ranges";

  for (const std::shared_ptr<Heap>& heap : heaps) heap->Close();
  queue_.Drain();
  EXPECT_EQ(AddressBudget::OfProcess().NextRangeAllowance(Bytes::Unlimited()), share);
}

TEST(AddressBudgetTest, ItIsAQuarterOfALimitedAddressSpace) {
  AddressBudget budget;
  EXPECT_EQ(budget.NextRangeAllowance(GiB(8)), MiB(128));
  budget.Reserved(GiB(3));
  EXPECT_EQ(budget.NextRangeAllowance(GiB(8)), Bytes());
}

TEST_F(ChunkTest, ChunksThatCannotBeMappedGoBack) {
  source_->map_fault = absl::InternalError("no page tables");
  EXPECT_EQ(member_.Allocate(1).status(), source_->map_fault);
  EXPECT_EQ(source_->held() + heap_->Report().usage.reserved_current, Bytes());
  source_->map_fault = absl::OkStatus();
  Allocate(member_, KiB(1));
}

TEST_F(ChunkTest, ChunksThatCannotBeUnmappedStayChargedAndTheirAddressesUnused) {
  expect_lost_ = MiB(64);
  void* block = Allocate(member_, MiB(64));
  Free(block, a_);
  source_->unmap_fault = absl::InternalError("the context is lost");
  EXPECT_EQ(TrimAll(), Bytes());
  EXPECT_EQ(queue_.Counters().leaked_bytes, MiB(64));
  source_->unmap_fault = absl::OkStatus();
  EXPECT_NE(Allocate(member_, MiB(64)), block);
}

TEST_F(ChunkTest, ClosingWaitsForTheDeviceOnlyForLiveBlocksOfUnattachedStreams) {
  Allocate(member_, MiB(64));
  FreeBusy(Allocate(b_, MiB(64)), b_);
  TrimAll();
  EXPECT_EQ(device_waits_, 0);
  void* live = Allocate(b_, MiB(64));
  Guard(live, MiB(64), stream_backend_->Enqueue(b_));
  stream_backend_->Destroy(b_);
  heap_->Close();
  queue_.Drain();
  EXPECT_EQ(device_waits_, 1);
}

TEST_F(ChunkTest, AnInputOfAnUnattachedCaptureGoesBackBehindTheDeviceButNotDuringACapture) {
  void* input = Allocate(b_, MiB(64));
  Guard(input, MiB(64), stream_backend_->Enqueue(b_));
  stream::Graph graph = stream_backend_->BeginCapture(b_);
  Free(input, b_);
  stream_backend_->EndCapture(b_);
  stream_backend_->DestroyGraph(graph);
  queue_.Drain();

  ASSERT_EQ(member_.BeginCapture(), absl::OkStatus());
  stream_backend_->BeginCapture(a_);
  EXPECT_EQ(TrimAll(), Bytes());
  stream_backend_->EndCapture(a_);
  ASSERT_EQ(member_.EndCapture(nullptr), absl::OkStatus());
  EXPECT_EQ(TrimAll(), MiB(64));
}

TEST_F(ChunkTest, IfTheWaitForTheDeviceFailsItsChunksStayMapped) {
  expect_lost_ = MiB(64);
  void* live = Allocate(b_, MiB(64));
  source_->on_await_device = [] { return absl::InternalError("an illegal address"); };
  heap_->Close();
  queue_.Drain();
  EXPECT_TRUE(source_->Covers(Address(live), MiB(64).count()));
  EXPECT_EQ(queue_.Counters().leaked_bytes, MiB(64));
}

}  // namespace
}  // namespace mb::heap
