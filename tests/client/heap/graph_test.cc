#include <array>
#include <atomic>
#include <thread>
#include <tuple>

#include "tests/client/heap/heap_fixture.h"
#include "tests/support/eventually.h"

namespace mb::heap {
namespace {

using absl::StatusCode;
using State = stream::Capture::State;

enum class Use { kUnattached, kAttached, kAnnounced };

class GraphTest : public test::HeapFixture,
                  public testing::WithParamInterface<std::tuple<Backing, Use>> {
 protected:
  GraphTest() : HeapFixture(std::get<Backing>(GetParam())) {
    if (use() != Use::kUnattached) member_.emplace(Attach(a_, {.skip_capture_check = announces()}));
  }

  static Use use() { return std::get<Use>(GetParam()); }
  static bool announces() { return use() == Use::kAnnounced; }

  void Begin() {
    if (announces()) {
      ASSERT_EQ(member_->BeginCapture(), absl::OkStatus());
    }
    graph_ = stream_backend_->BeginCapture(a_);
  }
  void End() {
    stream_backend_->EndCapture(a_);
    if (announces() && member_) {
      ASSERT_EQ(member_->EndCapture(graph_), absl::OkStatus());
    }
  }
  void DestroyGraph() {
    stream_backend_->DestroyGraph(graph_);
    queue_.Drain();
  }

  std::optional<Member> member_;
  stream::Graph graph_ = nullptr;
};

std::string GraphTestName(const testing::TestParamInfo<GraphTest::ParamType>& run) {
  constexpr std::array kNames = {"Unattached", "Attached", "Announced"};
  return test::Label(std::get<Backing>(run.param)) +
         kNames[static_cast<size_t>(std::get<Use>(run.param))];
}

INSTANTIATE_TEST_SUITE_P(, GraphTest,
                         testing::Combine(test::kBackings,
                                          testing::Values(Use::kUnattached, Use::kAttached,
                                                          Use::kAnnounced)),
                         GraphTestName);

TEST_P(GraphTest, TemporariesAreReusedInTheCaptureAndByNobodyElse) {
  source_->cap = MiB(64);
  Begin();
  void* first = Allocate(a_, MiB(8));
  void* second = Allocate(a_, MiB(8));
  Free(first, a_);
  Free(second, a_);
  EXPECT_EQ(Allocate(a_, MiB(16)), first);
  Free(first, a_);
  End();

  EXPECT_EQ(heap_->Report().graph, MiB(16));
  EXPECT_EQ(TrimAll(), ByBacking(Bytes(), MiB(48)));
  void* rest = Allocate(a_, MiB(48));
  EXPECT_EQ(heap_->Allocate(1, a_).status().code(), StatusCode::kResourceExhausted);
  DestroyGraph();
  EXPECT_EQ(heap_->Report().graph, Bytes());
  Free(rest, a_);
  EXPECT_EQ(TrimAll(), MiB(64));
}

TEST_P(GraphTest, AnOutputFreedLaterWaitsForTheGraphAndForItsLastReader) {
  Begin();
  void* output = Allocate(a_, MiB(64));
  End();
  const auto reader = FreeBusy(output, b_);
  EXPECT_NE(Allocate(b_, MiB(64)), output);
  DestroyGraph();
  EXPECT_EQ(TrimAll(/*wait=*/false), Bytes());
  EXPECT_EQ(TrimAll(), MiB(64));
  EXPECT_TRUE(stream_backend_->Finished(reader));
}

TEST_P(GraphTest, AnOutputMayOutliveItsGraph) {
  Begin();
  void* output = Allocate(a_, MiB(64));
  End();
  DestroyGraph();
  EXPECT_EQ(TrimAll(), Bytes());
  FreeBusy(output, a_);
  EXPECT_EQ(Allocate(a_, MiB(64)), output);
}

TEST_P(GraphTest, AnInputFreedInTheCaptureIsNotOverwrittenByIt) {
  void* input = Allocate(a_, MiB(64));
  const auto writer = stream_backend_->Enqueue(a_);
  Begin();
  Free(input, a_);
  EXPECT_NE(Allocate(a_, MiB(64)), input);
  End();
  EXPECT_EQ(TrimAll(), Bytes());
  DestroyGraph();
  EXPECT_NE(Allocate(b_, MiB(64)), input) << "the work from before the capture is still running";
  EXPECT_FALSE(stream_backend_->Finished(writer));
  EXPECT_EQ(TrimAll(), MiB(64));
  EXPECT_EQ(heap_->Report().quarantined, Bytes());
}

TEST_P(GraphTest, ACaptureTakesOnlyMemoryWhoseWorkHasFinished) {
  source_->cap = MiB(64);
  void* block = Allocate(a_, MiB(64));
  const auto work = FreeBusy(block, a_);
  Begin();
  if (use() == Use::kAttached) {
    // No fence covers that free, and the capture allows none.
    EXPECT_EQ(heap_->Allocate(MiB(8).count(), a_).status().code(), StatusCode::kResourceExhausted);
  } else {
    EXPECT_EQ(Allocate(a_, MiB(8)), block);
    EXPECT_TRUE(stream_backend_->Finished(work)) << "the graph may be launched on another stream";
  }
  End();
  DestroyGraph();
}

TEST_P(GraphTest, ABlockOfTwoGraphsWaitsForBoth) {
  Begin();
  void* shared = Allocate(a_, MiB(64));
  End();
  stream::Graph producer = graph_;
  Begin();
  Free(shared, a_);
  End();
  DestroyGraph();
  EXPECT_EQ(TrimAll(), Bytes());
  graph_ = producer;
  DestroyGraph();
  EXPECT_EQ(TrimAll(), MiB(64));
}

TEST_P(GraphTest, AGraphKeepsItsMemoryWhenTheHeapIsClosed) {
  Begin();
  Free(Allocate(a_, KiB(1)), a_);
  Allocate(a_, MiB(8));
  End();
  Allocate(a_, MiB(100));
  heap_->Close();
  queue_.Drain();
  // The last block, if it has no fence, needs a wait for the device, which waits for the graph.
  EXPECT_EQ(source_->held(), ByBacking(MiB(66), member_ ? MiB(10) : MiB(114)));
  DestroyGraph();
}

TEST_P(GraphTest, DetachingInMidCaptureHandsTheMemoryToTheGraph) {
  Begin();
  Free(Allocate(a_, MiB(8)), a_);
  member_.reset();
  End();
  EXPECT_EQ(TrimAll(), ByBacking(Bytes(), MiB(56)));
  DestroyGraph();
  EXPECT_EQ(TrimAll(), ByBacking(MiB(64), MiB(8)));
}

TEST_P(GraphTest, AFailedCaptureGivesItsMemoryBack) {
  Begin();
  void* block = Allocate(a_, MiB(8));
  stream_backend_->SetCaptureState(a_, State::kInvalidated);
  Free(block, a_);
  DestroyGraph();
  graph_ = nullptr;
  End();
  EXPECT_EQ(TrimAll(), MiB(64));
}

TEST_P(GraphTest, EachOfTwoCapturesInARowKeepsItsOwnTemporaries) {
  Begin();
  void* first = Allocate(a_, MiB(8));
  Free(first, a_);
  End();
  stream::Graph earlier = graph_;
  Begin();
  void* second = Allocate(a_, MiB(8));
  EXPECT_NE(second, first);
  Free(second, a_);
  End();
  DestroyGraph();
  EXPECT_EQ(heap_->Report().graph, MiB(8));
  EXPECT_NE(Allocate(a_, MiB(8)), first);
  graph_ = earlier;
  DestroyGraph();
  EXPECT_EQ(heap_->Report().graph, Bytes());
}

TEST_P(GraphTest, AnInputIsReusedAfterItsGraphWhileItsSegmentStaysInUse) {
  source_->cap = MiB(64);
  void* input = Allocate(a_, MiB(32));
  Allocate(a_, MiB(31));
  void* later = Allocate(a_, MiB(1));
  const auto writer = stream_backend_->Enqueue(a_);
  Begin();
  Free(input, a_);
  End();
  Free(later, a_);
  DestroyGraph();
  EXPECT_EQ(heap_->Report().quarantined, Bytes());
  EXPECT_EQ(Allocate(b_, MiB(32)), input);
  EXPECT_TRUE(stream_backend_->Follows(b_, writer));
  EXPECT_EQ(device_waits_, 0);
}

TEST_P(GraphTest, AnInputFreedInAFailedCaptureWaitsForItsEarlierWork) {
  source_->cap = MiB(64);
  void* input = Allocate(a_, MiB(62));
  void* later = Allocate(a_, MiB(2));
  const auto writer = stream_backend_->Enqueue(a_);
  Begin();
  stream_backend_->SetCaptureState(a_, State::kInvalidated);
  Free(input, a_);
  graph_ = nullptr;
  End();
  Free(later, a_);
  EXPECT_EQ(Allocate(b_, MiB(64)), input);
  EXPECT_TRUE(stream_backend_->Follows(b_, writer));
}

using UnannouncedCaptureTest = test::EachBackingTest;
MB_ON_EACH_BACKING(UnannouncedCaptureTest);

TEST_P(UnannouncedCaptureTest, TheWarmPathServesNoCallInIt) {
  const Member member = Attach(a_);
  void* input = Allocate(member, KiB(4));
  void* earlier = Allocate(member, KiB(4));
  Free(earlier, a_);
  stream::Graph graph = stream_backend_->BeginCapture(a_);
  EXPECT_EQ(member.TryAllocate(4096), nullptr);
  EXPECT_FALSE(member.TryFree(input));
  EXPECT_FALSE(heap_->TryFree(input));
  EXPECT_EQ(heap_->Free(input), absl::OkStatus());
  stream_backend_->EndCapture(a_);
  EXPECT_EQ(member.TryAllocate(4096), earlier);
  EXPECT_NE(Allocate(member, KiB(4)), input);
  stream_backend_->DestroyGraph(graph);
  queue_.Drain();
  EXPECT_EQ(heap_->Report().graph, Bytes());
}

TEST_P(UnannouncedCaptureTest, TheCheckIsSkippedOnlyWhileEveryMemberSkipsIt) {
  const Member skipping = Attach(a_, {.skip_capture_check = true});
  const auto checks_of_a_pair = [&] {
    const int before = stream_backend_->counts().capture_checks;
    Free(Allocate(skipping, KiB(4)), a_);
    return stream_backend_->counts().capture_checks - before;
  };
  checks_of_a_pair();
  std::optional<Member> checking(Attach(a_));
  EXPECT_EQ(checks_of_a_pair(), 2);
  checking.reset();
  EXPECT_EQ(checks_of_a_pair(), 0);
}

TEST_P(UnannouncedCaptureTest, PressureDuringItIsAnsweredOnceItEnds) {
  const Member member = Attach(a_);
  FreeBusy(Allocate(member, MiB(64)), a_);
  std::atomic<int> wakes = 0;
  heap_->WatchIdle([&] { ++wakes; });
  stream_backend_->BeginCapture(a_);
  EXPECT_EQ(TrimAll(), Bytes());
  queue_.Drain();
  EXPECT_EQ(wakes, 0);
  stream_backend_->EndCapture(a_);
  EXPECT_TRUE(test::Eventually([&] { return wakes > 0; }));
  heap_->WatchIdle(nullptr);
  EXPECT_EQ(TrimAll(), MiB(64));
}

TEST_P(UnannouncedCaptureTest, AFenceThatFallsIntoItIsNotTrusted) {
  const Member member = Attach(a_);
  for (const bool ends_at_once : {false, true}) {
    const auto work = FreeBusy(Allocate(member, MiB(64)), a_);
    stream_backend_->RaceNextRecord(ends_at_once);
    EXPECT_EQ(TrimAll(/*wait=*/false), Bytes());
    stream_backend_->EndCapture(a_);
    queue_.Drain();
    EXPECT_EQ(TrimAll(), MiB(64));
    EXPECT_TRUE(stream_backend_->Finished(work));
    EXPECT_EQ(heap_->Report().quarantined, Bytes());
  }
}

TEST_P(UnannouncedCaptureTest, FreeBlocksOfAStreamThatIsDetachedInItStillGoBack) {
  std::optional<Member> member(Attach(a_));
  FreeBusy(Allocate(*member, MiB(64)), a_);
  stream::Graph graph = stream_backend_->BeginCapture(a_);
  member.reset();
  const Bytes during = TrimAll();
  EXPECT_EQ(device_waits_, 0);
  stream_backend_->EndCapture(a_);
  stream_backend_->Destroy(a_);
  stream_backend_->DestroyGraph(graph);
  queue_.Drain();
  EXPECT_EQ(during + TrimAll(), MiB(64));
}

TEST_P(UnannouncedCaptureTest, ClosingTheHeapInItLeavesLiveBlocksToTheGraph) {
  const Member member = Attach(a_);
  Allocate(member, MiB(64));
  stream::Graph graph = stream_backend_->BeginCapture(a_);
  heap_->Close();
  stream_backend_->EndCapture(a_);
  queue_.Drain();
  EXPECT_EQ(source_->held(), MiB(64));
  stream_backend_->DestroyGraph(graph);
}

TEST_P(UnannouncedCaptureTest, AClosedHeapWaitsForTheDeviceOnlyAfterABlockingStreamsCapture) {
  Allocate(b_, MiB(64));
  stream_backend_->SetCaptureState(nullptr, State::kImplicit);
  heap_->Close();
  queue_.Drain();
  EXPECT_EQ(device_waits_, 0);
  stream_backend_->EndCapture(nullptr);
}

TEST_P(UnannouncedCaptureTest, AnotherThreadGetsNoUnfencedBlockOfTheNullStreamDuringIt) {
  const Member member = Attach(nullptr);
  void* block = Allocate(member, KiB(4));
  FreeBusy(block, nullptr);
  stream_backend_->SetCaptureState(nullptr, State::kImplicit);
  std::thread([&] { EXPECT_NE(Allocate(member, KiB(4)), block); }).join();
  stream_backend_->EndCapture(nullptr);
}

using CaptureMisuseTest = test::EachBackingTest;
MB_ON_EACH_BACKING(CaptureMisuseTest);

TEST_P(CaptureMisuseTest, CallsOutOfOrderAreRefused) {
  const Member member = Attach(a_);
  EXPECT_EQ(member.EndCapture(nullptr).code(), StatusCode::kFailedPrecondition);
  ASSERT_EQ(member.BeginCapture(), absl::OkStatus());
  EXPECT_EQ(member.BeginCapture().code(), StatusCode::kFailedPrecondition);
  stream::Graph graph = stream_backend_->BeginCapture(a_);
  EXPECT_EQ(member.EndCapture(graph).code(), StatusCode::kFailedPrecondition);
  stream_backend_->EndCapture(a_);
  EXPECT_EQ(member.EndCapture(nullptr), absl::OkStatus());

  stream_backend_->BeginCapture(b_);
  EXPECT_EQ(Member::Open(heap_, b_).status().code(), StatusCode::kFailedPrecondition);
}

TEST_P(CaptureMisuseTest, WithoutTheCheckAnUnannouncedCaptureIsReportedAtTheFirstMiss) {
  const Member member = Attach(a_, {.skip_capture_check = true});
  FreeBusy(Allocate(member, MiB(8)), a_);
  stream::Graph graph = stream_backend_->BeginCapture(a_);
  EXPECT_EQ(TrimAll(), Bytes());
  EXPECT_EQ(member.Allocate(MiB(100).count()).status().code(), StatusCode::kFailedPrecondition);
  stream_backend_->EndCapture(a_);
  stream_backend_->DestroyGraph(graph);
}

TEST_P(CaptureMisuseTest, TheLegacyStreamIsLeftAloneWhileAnotherCaptures) {
  void* block = Allocate(nullptr, MiB(8));
  stream_backend_->SetCaptureState(nullptr, State::kImplicit);
  const auto work = FreeBusy(block, nullptr);
  EXPECT_EQ(TrimAll(), Bytes());
  stream_backend_->EndCapture(nullptr);
  EXPECT_EQ(TrimAll(), MiB(64));
  EXPECT_TRUE(stream_backend_->Finished(work));
}

}  // namespace
}  // namespace mb::heap
