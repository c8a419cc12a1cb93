#include <atomic>
#include <future>
#include <random>
#include <vector>

#include "tests/client/heap/heap_fixture.h"
#include "tests/support/eventually.h"

namespace mb::heap {
namespace {

using absl::StatusCode;
using test::Eventually;
using Work = test::FakeStreamBackend::Work;
using test::Address;

using HeapTest = test::EachBackingTest;
MB_ON_EACH_BACKING(HeapTest);

TEST_P(HeapTest, TheWarmPathReusesAtOnceAndOnlyChecksForACapture) {
  const Member member = Attach(a_);
  void* first = Allocate(member, KiB(4));
  FreeBusy(first, a_);
  const int calls = stream_backend_->counts().calls;
  const int checks = stream_backend_->counts().capture_checks;
  for (int i = 0; i < 100; ++i) {
    ASSERT_EQ(member.TryAllocate(4096), first);
    ASSERT_TRUE(member.TryFree(first));
    ASSERT_EQ(heap_->TryAllocate(4096, a_), first);
    ASSERT_TRUE(i % 2 == 0 ? heap_->TryFree(first) : heap_->TryFree(first, a_));
  }
  EXPECT_EQ(stream_backend_->counts().calls, calls);
  EXPECT_EQ(stream_backend_->counts().capture_checks, checks + 400);
  EXPECT_EQ(heap_->source_calls().growth_requests, 1);
}

TEST_P(HeapTest, PicksTheBestFitAndCoalesces) {
  const Member member = Attach(a_);
  std::vector<void*> blocks;
  for (const int size : {8, 2, 4, 2, 6, 2}) blocks.push_back(Allocate(member, MiB(size)));
  for (const int i : {0, 2, 4}) Free(blocks[i], a_);
  void* fit = Allocate(member, MiB(5));
  EXPECT_EQ(fit, blocks[4]);
  for (void* block : {fit, blocks[1], blocks[5], blocks[3]}) Free(block, a_);
  EXPECT_EQ(member.TryAllocate(MiB(64).count()), blocks[0]);
}

TEST_P(HeapTest, ASmallBlockDoesNotPinALargeSegment) {
  const Member member = Attach(a_);
  void* large = Allocate(member, Bytes(kMaxSmallBlock + 1));
  Allocate(member, Bytes(kMaxSmallBlock));
  Free(large, a_);
  EXPECT_EQ(TrimAll(), MiB(64));
  EXPECT_EQ(source_->held(), MiB(2));
}

TEST_P(HeapTest, ExtremeSizesGiveClearResultsAndChangeNothing) {
  const Member member = Attach(a_);
  EXPECT_EQ(Allocate(member, Bytes(0)), nullptr);
  EXPECT_EQ(member.Free(nullptr), absl::OkStatus());
  const uintptr_t first = Address(Allocate(member, Bytes(1)));
  EXPECT_EQ(Address(Allocate(member, Bytes(1))), first + 256);
  Free(Allocate(member, MiB(8)), a_);
  const Member limited = Attach(a_, {.max = GiB(1)});
  for (const uint64_t size : {kMaxBlock + 1, uint64_t{1} << 63, UINT64_MAX - 255, UINT64_MAX}) {
    EXPECT_EQ(member.Allocate(size).status().code(), StatusCode::kResourceExhausted);
    EXPECT_EQ(limited.Allocate(size).status().code(), StatusCode::kResourceExhausted);
    EXPECT_EQ(source_->last_refusal.requested, Bytes(size));
  }
  EXPECT_EQ(Used(), Bytes(512));
  EXPECT_EQ(source_->held(), MiB(66));
}

TEST_P(HeapTest, UnknownInteriorAndFreedPointersAreRefused) {
  const Member member = Attach(a_);
  auto* live = static_cast<char*>(Allocate(member, KiB(4)));
  void* freed = Allocate(member, KiB(4));
  Free(freed, a_);
  for (void* bad : {static_cast<void*>(this), static_cast<void*>(live + 256), freed}) {
    EXPECT_EQ(member.Free(bad).code(), StatusCode::kInvalidArgument);
    EXPECT_EQ(heap_->Free(bad).code(), StatusCode::kInvalidArgument);
    EXPECT_EQ(heap_->Free(bad, b_).code(), StatusCode::kInvalidArgument);
  }
  EXPECT_EQ(Used(), KiB(4));
}

TEST_P(HeapTest, ABlockInAFastBinIsAsFreeAsAnyOther) {
  source_->cap = MiB(2);
  const Member first = Attach(a_);
  const Member second = Attach(a_);
  Allocate(first, KiB(16));
  std::vector<void*> blocks(127);
  for (void*& block : blocks) block = Allocate(first, KiB(16));
  for (void* block : blocks) ASSERT_TRUE(first.TryFree(block));
  EXPECT_EQ(first.Free(blocks[5]).code(), StatusCode::kInvalidArgument);
  EXPECT_EQ(heap_->Free(blocks[5], b_).code(), StatusCode::kInvalidArgument);

  void* again = second.TryAllocate(KiB(16).count());
  EXPECT_EQ(first.Report().used, KiB(16));
  EXPECT_EQ(second.Report().used, KiB(16));
  ASSERT_TRUE(second.TryFree(again));
  EXPECT_EQ(Allocate(b_, MiB(2) - KiB(16)), blocks[0]);
}

TEST_P(HeapTest, TheWarmPathServesAnotherSizeFromTheFastBins) {
  const Member member = Attach(a_);
  Allocate(member, KiB(16));
  std::vector<void*> blocks(127);
  for (void*& block : blocks) block = Allocate(member, KiB(16));
  for (void* block : blocks) ASSERT_TRUE(member.TryFree(block));
  EXPECT_EQ(member.TryAllocate(KiB(64).count()), blocks[0]);
}

TEST_P(HeapTest, EachMemberHasItsOwnLimitAndFigures) {
  const Member tight = Attach(a_, {.max = MiB(4), .name = "join\n"});
  const Member loose = Attach(a_);
  void* block = Allocate(tight, MiB(3));
  Allocate(loose, MiB(30));
  EXPECT_EQ(tight.Allocate(MiB(2).count()).status().code(), StatusCode::kResourceExhausted);
  const LimitRefusal& refusal = source_->last_refusal;
  EXPECT_EQ(refusal.member_id, tight.Report().id);
  EXPECT_EQ(refusal.limit, MiB(4));
  EXPECT_EQ(refusal.shortfall, MiB(1));
  EXPECT_EQ(refusal.usage, (PoolUsage{MiB(64), MiB(64), MiB(33), MiB(33)}));
  EXPECT_EQ(refusal.message.find('\n'), std::string::npos);

  EXPECT_EQ(loose.Free(block), absl::OkStatus());
  EXPECT_EQ(Allocate(a_, MiB(2)), block);
  const MemberReport report = tight.Report();
  EXPECT_EQ(report.used, MiB(2)) << "the heap counts against the stream's oldest member";
  EXPECT_EQ(report.peak_used, MiB(3));
  EXPECT_EQ(report.refusals, 1);
  EXPECT_EQ(loose.Report().used, MiB(30));
  EXPECT_NE(loose.Report().id, report.id);
}

TEST_P(HeapTest, AScopeWithoutAStreamCountsAcrossStreams) {
  const Member member = Attach(a_);
  const Member scope = Attach(std::nullopt, {.max = MiB(4)});
  void* block = Must(scope.Allocate(MiB(2).count(), a_));
  Must(scope.Allocate(MiB(2).count(), b_));
  EXPECT_EQ(scope.Allocate(1, b_).status().code(), StatusCode::kResourceExhausted);
  EXPECT_EQ(scope.Allocate(1).status().code(), StatusCode::kInvalidArgument);
  EXPECT_EQ(member.Allocate(1, b_).status().code(), StatusCode::kInvalidArgument);
  EXPECT_EQ(member.Free(block), absl::OkStatus());
  EXPECT_EQ(scope.Report().used, MiB(2));
}

TEST_P(HeapTest, TheLimitHoldsIfItFillsUpDuringAGrowth) {
  const Member member = Attach(a_, {.max = MiB(8)});
  Free(Allocate(member, KiB(1)), a_);
  source_->before_adopt = [&] { EXPECT_NE(member.TryAllocate(1024), nullptr); };
  void* pin = Allocate(member, KiB(1));
  EXPECT_FALSE(member.Allocate((MiB(8) - KiB(1)).count()).ok());
  Free(pin, a_);
  EXPECT_EQ(member.Report().used, KiB(1));
  EXPECT_EQ(TrimAll(), MiB(64));
}

TEST_P(HeapTest, BlocksOutliveTheirMemberAndItsStream) {
  std::optional<Member> member = Attach(a_);
  void* kept = Allocate(*member, MiB(8));
  const Work work = FreeBusy(Allocate(*member, MiB(8)), a_);
  member.reset();
  stream_backend_->Destroy(a_);
  EXPECT_EQ(heap_->Report().members.at(0).used, MiB(8));
  EXPECT_EQ(heap_->Free(kept).code(), StatusCode::kFailedPrecondition);

  Free(kept, b_);
  EXPECT_TRUE(heap_->Report().members.empty());
  EXPECT_EQ(TrimAll(/*wait=*/false), Bytes());
  EXPECT_EQ(TrimAll(), MiB(64));
  EXPECT_TRUE(stream_backend_->Finished(work));
}

TEST_P(HeapTest, AnotherStreamGetsAnIdleSegmentOnlyOnceItsWorkHasFinished) {
  const Member first = Attach(a_);
  const Member second = Attach(b_);
  std::vector<void*> blocks(16);
  for (void*& block : blocks) block = Allocate(first, MiB(4));
  for (void* block : blocks) FreeBusy(block, a_);
  EXPECT_EQ(stream_backend_->counts().records, 0);

  EXPECT_NE(Allocate(second, MiB(64)), blocks[0]);
  EXPECT_EQ(stream_backend_->counts().records, 1) << "one fence covers all the frees";
  stream_backend_->Finish(a_);
  EXPECT_EQ(Allocate(second, MiB(64)), blocks[0]);
  EXPECT_EQ(stream_backend_->counts().waits, 0);
}

TEST_P(HeapTest, OnceGrowthIsRefusedFreeBlocksServeAnotherStreamBehindAFence) {
  source_->cap = MiB(64);
  const Member first = Attach(a_);
  const Member second = Attach(b_);
  Allocate(first, MiB(16));
  void* middle = Allocate(first, MiB(32));
  Allocate(first, MiB(16));
  const Work work = FreeBusy(middle, a_);

  const Bytes size = ByBacking(KiB(1), MiB(1));  // For a small block, a chunk would move.
  EXPECT_EQ(Allocate(second, size), middle);
  EXPECT_TRUE(stream_backend_->Follows(b_, work));
  EXPECT_FALSE(stream_backend_->Finished(work));
  Allocate(first, MiB(32) - size);
  EXPECT_EQ(Used(), MiB(64));
}

TEST_P(HeapTest, ABlockFreedOnAnotherStreamIsReusableThereAtOnce) {
  const Member first = Attach(a_);
  const Member second = Attach(b_);
  void* block = Allocate(first, MiB(4));
  FreeBusy(block, b_);
  EXPECT_EQ(first.Report().used, Bytes());
  EXPECT_NE(Allocate(first, MiB(4)), block);
  EXPECT_EQ(second.TryAllocate(MiB(4).count()), block);
  EXPECT_EQ(stream_backend_->counts().records, 0);
}

TEST_P(HeapTest, AProducerAndAConsumerDoNotGrowForEver) {
  const Member producer = Attach(a_);
  const Member consumer = Attach(b_);
  for (int i = 0; i < 500; ++i) {
    Free(Allocate(consumer, MiB(3)), b_);
    FreeBusy(Allocate(producer, MiB(i % 2 == 0 ? 64 : 5)), b_);
    stream_backend_->Finish(b_);
  }
  EXPECT_LE(heap_->Report().usage.reserved_high, MiB(256));
}

TEST_P(HeapTest, StreamsThatTakeTurnsSoonStopTakingEachOthersSegment) {
  const Member first = Attach(a_);
  const Member second = Attach(b_);
  const auto turns = [&] {
    for (int i = 0; i < 10; ++i) {
      for (const Member* member : {&first, &second}) {
        EXPECT_EQ(member->Free(Allocate(*member, MiB(8))), absl::OkStatus());
      }
    }
    return stream_backend_->counts().calls;
  };
  const int calls = turns();
  EXPECT_EQ(turns(), calls);
}

TEST_P(HeapTest, AnUnattachedStreamFencesEachFreeAndIsNotMistakenForItsSuccessor) {
  void* block = Allocate(a_, MiB(64));
  FreeBusy(block, a_);
  EXPECT_EQ(Allocate(a_, MiB(64)), block);
  FreeBusy(block, a_);
  EXPECT_EQ(stream_backend_->counts().records, 2);

  stream_backend_->Recreate(a_);
  EXPECT_NE(Allocate(a_, MiB(64)), block);
}

TEST_P(HeapTest, ThePerThreadHandleIsNeverAttached) {
  const Member member = Attach(CU_STREAM_PER_THREAD);
  void* block = Allocate(member, MiB(64));
  FreeBusy(block, CU_STREAM_PER_THREAD);
  stream_backend_->Recreate(CU_STREAM_PER_THREAD);  // As another thread sees it.
  EXPECT_NE(Allocate(member, MiB(64)), block);
}

TEST_P(HeapTest, WhatIsTooSmallIsReturnedOrExtendedWithoutWaitingForItsWork) {
  const Member member = Attach(a_);
  FreeBusy(Allocate(member, KiB(1)), a_);
  FreeBusy(Allocate(member, MiB(100)), a_);
  Allocate(member, MiB(200));
  EXPECT_EQ(stream_backend_->counts().waits, 0);
  EXPECT_EQ(source_->held(), ByBacking(MiB(302), MiB(202)));
  stream_backend_->Finish(a_);
  EXPECT_TRUE(Eventually([&] { return source_->held() == ByBacking(MiB(200), MiB(202)); }));
}

TEST_P(HeapTest, AReleaseThatIsStuckBehindAKernelHoldsUpNoAllocation) {
  source_->cap = GiB(1);
  std::promise<void> kernel;
  source_->on_unmap = [ended = kernel.get_future().share()](Range) { ended.wait(); };
  const Member member = Attach(a_);
  for (const int size : {100, 200, 300}) Free(Allocate(member, MiB(size)), a_);
  EXPECT_EQ(source_->held(), ByBacking(MiB(600), MiB(300)));
  kernel.set_value();
  EXPECT_TRUE(Eventually([&] { return source_->held() == MiB(300); }));
}

TEST_P(HeapTest, AWarmPairOnAnUnattachedStreamIsFencedWithThreeCallsBesideItsCaptureChecks) {
  Allocate(a_, KiB(1));
  void* block = Allocate(a_, MiB(8));
  Free(block, a_);
  const int calls = stream_backend_->counts().calls;
  EXPECT_EQ(Allocate(a_, MiB(8)), block);
  const Work work = FreeBusy(block, a_);
  EXPECT_EQ(stream_backend_->counts().calls - calls, 3);

  stream_backend_->Destroy(a_);
  stream_backend_->Recreate(a_);
  EXPECT_TRUE(Allocate(a_, MiB(8)) != block || stream_backend_->Follows(a_, work));
}

TEST_P(HeapTest, AScopeOnAnUnattachedStreamKeepsItsCountOnTheWarmPath) {
  const Member scope = Must(Member::Open(heap_, std::nullopt, {.max = MiB(8)}));
  Allocate(a_, KiB(1));
  Free(Allocate(a_, MiB(16)), a_);
  const int calls = stream_backend_->counts().calls;
  void* block = Must(scope.Allocate(MiB(8).count(), a_));
  EXPECT_EQ(scope.Report().used, MiB(8));
  EXPECT_EQ(scope.Free(block, a_), absl::OkStatus());
  EXPECT_EQ(stream_backend_->counts().calls - calls, 3);
  EXPECT_EQ(scope.Report().used, Bytes());
  EXPECT_TRUE(absl::IsResourceExhausted(scope.Allocate(MiB(9).count(), a_).status()));
}

TEST_P(HeapTest, AStreamForEachTaskDoesNotGrowTheHeap) {
  std::mt19937 random(1);
  for (int task = 0; task < 1000; ++task) {
    Free(Allocate(a_, MiB(1 + random() % 40)), a_);
    stream_backend_->Destroy(a_);
    stream_backend_->Recreate(a_);
  }
  EXPECT_EQ(source_->peak(), MiB(64));
}

TEST_P(HeapTest, ThePeakStaysUnderTheCapWhenAGrowthOverlapsARelease) {
  source_->cap = MiB(64);
  Free(Allocate(a_, MiB(64)), a_);
  source_->after_next_release = [&] { Allocate(a_, MiB(64)); };
  TrimAll();
  EXPECT_EQ(Used(), MiB(64));
  EXPECT_EQ(heap_->Report().usage.reserved_high, MiB(64));
}

TEST_P(HeapTest, AnEmptyHeapServesItsWholeCap) {
  source_->cap = MiB(1024);
  const Member first = Attach(a_);
  const Member second = Attach(b_);
  FreeBusy(Allocate(first, MiB(256)), a_);
  FreeBusy(Allocate(second, KiB(1)), a_);
  FreeBusy(Allocate(second, MiB(300)), b_);
  Allocate(first, MiB(1024));
  EXPECT_EQ(source_->held(), MiB(1024));
}

TEST_P(HeapTest, TrimGivesNoMoreThanItMust) {
  source_->cap = GiB(1);
  const Member member = Attach(a_);
  std::vector<void*> blocks;
  for (const int size : {64, 100, 200}) blocks.push_back(Allocate(member, MiB(size)));
  for (void* block : blocks) Free(block, a_);
  EXPECT_EQ(heap_->Trim(Bytes(), true), Bytes());
  EXPECT_EQ(heap_->Trim(MiB(70), true), ByBacking(MiB(100), MiB(70)));
  EXPECT_EQ(heap_->Trim(MiB(201), true), ByBacking(MiB(264), MiB(202)));
}

TEST_P(HeapTest, AWatcherHearsOfIdleSegmentsAndOfTheirFences) {
  const Member member = Attach(a_);
  std::atomic<int> wakes = 0;
  heap_->WatchIdle([&] { ++wakes; });
  void* last = Allocate(member, MiB(4));
  FreeBusy(Allocate(member, MiB(4)), a_);
  EXPECT_EQ(wakes, ByBacking(0, 1)) << "the rest of a segment is not idle, but its chunks are";
  FreeBusy(last, a_);
  EXPECT_EQ(wakes, 1);
  EXPECT_EQ(TrimAll(/*wait=*/false), Bytes());

  stream_backend_->Finish(a_);
  EXPECT_TRUE(Eventually([&] { return wakes == 2; }));
  EXPECT_EQ(TrimAll(/*wait=*/false), MiB(64));
  heap_->WatchIdle(nullptr);
}

TEST_P(HeapTest, AFaultedStreamsMemoryIsQuarantined) {
  source_->cap = expect_lost_ = MiB(64);
  const Member first = Attach(a_);
  void* live = Allocate(first, MiB(16));
  FreeBusy(Allocate(first, MiB(16)), a_);
  stream_backend_->Fault(a_);

  EXPECT_EQ(heap_->Allocate(1024, b_).status().code(), StatusCode::kResourceExhausted);
  EXPECT_EQ(heap_->Report().quarantined, MiB(48));
  EXPECT_EQ(first.Allocate(1024).status().code(), StatusCode::kInternal);
  Free(live, a_);
  EXPECT_EQ(heap_->Report().quarantined, MiB(64));
  EXPECT_EQ(TrimAll(), Bytes());
  heap_->Close();
  EXPECT_EQ(queue_.Counters().leaked_bytes, MiB(64));
}

TEST_P(HeapTest, AFaultAfterTheFenceQuarantinesToo) {
  expect_lost_ = MiB(64);
  void* block = Allocate(a_, MiB(64));
  FreeBusy(block, a_);
  EXPECT_EQ(TrimAll(/*wait=*/false), Bytes());
  stream_backend_->Fault(a_);
  EXPECT_NE(Allocate(b_, MiB(64)), block);
  EXPECT_EQ(heap_->Report().quarantined, MiB(64));
}

TEST_P(HeapTest, ClosingGivesEverythingBackBehindFences) {
  const Member member = Attach(a_);
  void* live = Allocate(member, MiB(8));
  stream_backend_->Enqueue(a_);
  heap_->Close();
  stream_backend_->Destroy(a_);
  queue_.SweepIncludingBlocking();
  EXPECT_EQ(source_->held(), MiB(64));
  EXPECT_EQ(member.Allocate(1).status().code(), StatusCode::kFailedPrecondition);
  EXPECT_EQ(member.Free(live).code(), StatusCode::kFailedPrecondition);
  stream_backend_->Finish(a_);
  EXPECT_TRUE(Eventually([&] { return source_->held().zero(); }));
}

}  // namespace
}  // namespace mb::heap
