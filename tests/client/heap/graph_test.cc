#include <tuple>

#include "tests/client/heap/heap_fixture.h"

namespace mb::heap {
namespace {

using absl::StatusCode;
using State = stream::Capture::State;

// Runs with the stream attached, when it announces its captures, and unattached.
class GraphTest : public test::HeapFixture,
                  public testing::WithParamInterface<std::tuple<Backing, bool>> {
 protected:
  GraphTest() : HeapFixture(std::get<Backing>(GetParam())) {
    if (std::get<bool>(GetParam())) member_.emplace(Attach(a_));
  }

  void Begin() {
    if (member_) {
      ASSERT_EQ(member_->BeginCapture(), absl::OkStatus());
    }
    graph_ = timeline_->BeginCapture(a_);
  }
  void End() {
    timeline_->EndCapture(a_);
    if (member_) {
      ASSERT_EQ(member_->EndCapture(graph_), absl::OkStatus());
    }
  }
  void DestroyGraph() {
    timeline_->DestroyGraph(graph_);
    queue_.Drain();
  }

  std::optional<Member> member_;
  stream::Graph graph_ = nullptr;
};

INSTANTIATE_TEST_SUITE_P(, GraphTest, testing::Combine(test::kBackings, testing::Bool()),
                         [](const auto& run) {
                           return test::Label(std::get<Backing>(run.param)) +
                                  (std::get<bool>(run.param) ? "Attached" : "Unattached");
                         });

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
  EXPECT_TRUE(timeline_->Finished(reader));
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
  const auto writer = timeline_->Enqueue(a_);
  Begin();
  Free(input, a_);
  EXPECT_NE(Allocate(a_, MiB(64)), input);
  End();
  EXPECT_EQ(TrimAll(), Bytes());
  DestroyGraph();
  EXPECT_NE(Allocate(b_, MiB(64)), input) << "the work from before the capture is still running";
  EXPECT_FALSE(timeline_->Finished(writer));
  EXPECT_EQ(TrimAll(), MiB(64));
  EXPECT_EQ(heap_->Report().quarantined, Bytes());
}

TEST_P(GraphTest, ACaptureTakesOnlyMemoryWhoseWorkHasFinished) {
  source_->cap = MiB(64);
  void* block = Allocate(a_, MiB(64));
  const auto work = FreeBusy(block, a_);
  Begin();
  EXPECT_EQ(Allocate(a_, MiB(8)), block);
  EXPECT_TRUE(timeline_->Finished(work)) << "the graph may be launched on another stream";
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
  EXPECT_EQ(source_->held(), ByBacking(MiB(66), member_ ? MiB(10) : MiB(110)));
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
  timeline_->SetCaptureState(a_, State::kInvalidated);
  Free(block, a_);
  DestroyGraph();
  graph_ = nullptr;
  End();
  EXPECT_EQ(TrimAll(), MiB(64));
}

using CaptureMisuseTest = test::EachBackingTest;
MB_ON_EACH_BACKING(CaptureMisuseTest);

TEST_P(CaptureMisuseTest, CallsOutOfOrderAreRefused) {
  const Member member = Attach(a_);
  EXPECT_EQ(member.EndCapture(nullptr).code(), StatusCode::kFailedPrecondition);
  ASSERT_EQ(member.BeginCapture(), absl::OkStatus());
  EXPECT_EQ(member.BeginCapture().code(), StatusCode::kFailedPrecondition);
  stream::Graph graph = timeline_->BeginCapture(a_);
  EXPECT_EQ(member.EndCapture(graph).code(), StatusCode::kFailedPrecondition);
  timeline_->EndCapture(a_);
  EXPECT_EQ(member.EndCapture(nullptr), absl::OkStatus());

  timeline_->BeginCapture(b_);
  EXPECT_EQ(Member::Open(heap_, b_).status().code(), StatusCode::kFailedPrecondition);
}

TEST_P(CaptureMisuseTest, AnUnannouncedCaptureIsNeverFencedAndIsReportedAtTheFirstMiss) {
  const Member member = Attach(a_);
  FreeBusy(Allocate(member, MiB(8)), a_);
  timeline_->BeginCapture(a_);
  EXPECT_EQ(TrimAll(), Bytes());
  EXPECT_EQ(member.Allocate(MiB(100).count()).status().code(), StatusCode::kFailedPrecondition);
  timeline_->EndCapture(a_);
}

TEST_P(CaptureMisuseTest, TheLegacyStreamIsLeftAloneWhileAnotherCaptures) {
  void* block = Allocate(nullptr, MiB(8));
  timeline_->SetCaptureState(nullptr, State::kImplicit);
  const auto work = FreeBusy(block, nullptr);
  EXPECT_EQ(TrimAll(), Bytes());
  timeline_->EndCapture(nullptr);
  EXPECT_EQ(TrimAll(), MiB(64));
  EXPECT_TRUE(timeline_->Finished(work));
}

}  // namespace
}  // namespace mb::heap
