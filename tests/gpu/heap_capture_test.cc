// Graph captures that nobody announces to the heap.

#include <optional>
#include <thread>
#include <vector>

#include "membroker/adapters/router.hpp"
#include "tests/gpu/client.h"
#include "tests/gpu/heap_fixture.h"

namespace mb::test {
namespace {

// Two attached streams, each with free blocks that its warm path would hand out.
class DetectedCaptureTest : public HeapTest {
 protected:
  static constexpr uint32_t kLiveSeed = 99;

  void SetUp() override {
    HeapTest::SetUp();
    if (!ready()) return;
    for (std::optional<GpuStream>* stream : {&first_, &second_}) {
      const membroker::Member& member =
          members_.emplace_back(heap_.Attach(stream->emplace().get()));
      member.Free(member.Allocate(kTouched.count()));
    }
    gpu().Check(gpu().driver().EventCreate(&event_, CU_EVENT_DISABLE_TIMING));
  }

  void TearDown() override {
    if (event_ != nullptr) gpu().driver().EventDestroy(event_);
    HeapTest::TearDown();
  }

  CUstream first() const { return first_.value().get(); }
  CUstream second() const { return second_.value().get(); }

  void MakeFollow(CUstream later, CUstream earlier) const {
    gpu().Check(gpu().driver().EventRecord(event_, earlier));
    gpu().Check(gpu().driver().StreamWaitEvent(later, event_, 0));
  }

  void WriteTemporary(CUstream stream) const {
    void* temporary = heap_.Allocate(kTouched.count(), stream);
    gpu().Fill(temporary, kTouched, 1, stream);
    heap_.Free(temporary, stream);
  }

  // Fills the blocks that the heap would hand out next on `streams`, replays the graph, and looks
  // at them again.
  void ExpectReplaySparesNewBlocks(const GpuGraph& graph, const std::vector<CUstream>& streams) {
    std::vector<void*> live;
    for (CUstream stream : streams) {
      for (int i = 0; i < 4; ++i) {
        gpu().Fill(live.emplace_back(heap_.Allocate(kTouched.count(), stream)), kTouched, kLiveSeed,
                   stream);
      }
    }
    gpu().Check(gpu().driver().CtxSynchronize());
    graph.Launch(first());
    for (void* block : live) {
      EXPECT_EQ(gpu().Mismatches(block, kTouched, kLiveSeed, first()), 0);
      heap_.Free(block, first());
    }
  }

  bool GraphBytesFallTo(Bytes bytes) const {
    return Eventually([&] { return Bytes(heap_.report().graph_bytes) == bytes; });
  }

  std::optional<GpuStream> first_;
  std::optional<GpuStream> second_;
  std::vector<membroker::Member> members_;
  CUevent event_ = nullptr;
};

TEST_F(DetectedCaptureTest, AGraphKeepsItsTemporariesAndItsFreedInputsUntilItIsDestroyed) {
  void* input = heap_.Allocate(kTouched.count(), first());
  std::optional<GpuGraph> graph(first());
  gpu().Fill(input, kTouched, 1, first());
  heap_.Free(input);
  WriteTemporary(first());
  graph->End();
  ExpectReplaySparesNewBlocks(*graph, {first(), second()});
  EXPECT_EQ(Bytes(heap_.report().graph_bytes), kTouched * 2);

  graph.reset();
  EXPECT_TRUE(GraphBytesFallTo(Bytes()));
  EXPECT_EQ(heap_.report().quarantined_bytes, 0);
}

TEST_F(DetectedCaptureTest, AStreamThatJoinsThroughAnEventIsPartOfIt) {
  void* input = heap_.Allocate(kTouched.count(), first());
  GpuGraph graph(first());
  void* handed_over = heap_.Allocate(kTouched.count(), first());
  MakeFollow(second(), first());
  WriteTemporary(second());
  for (void* block : {input, handed_over}) {
    gpu().Fill(block, kTouched, 1, second());
    heap_.Free(block, second());
  }
  MakeFollow(first(), second());
  graph.End();
  ExpectReplaySparesNewBlocks(graph, {first(), second()});
}

TEST_F(DetectedCaptureTest, ItsBlockMayBeFreedOnAStreamOutsideIt) {
  GpuGraph graph(first());
  void* output = heap_.Allocate(kTouched.count(), first());
  gpu().Fill(output, kTouched, 1, first());
  heap_.Free(output, second());
  graph.End();
  ExpectReplaySparesNewBlocks(graph, {second(), first()});
}

TEST_F(DetectedCaptureTest, TwoInARowOnOneStreamAreKeptApart) {
  std::optional<GpuGraph> earlier(first());
  WriteTemporary(first());
  earlier->End();
  GpuGraph later(first());
  WriteTemporary(first());
  later.End();
  EXPECT_EQ(Bytes(heap_.report().graph_bytes), kTouched * 2);
  earlier.reset();
  EXPECT_TRUE(GraphBytesFallTo(kTouched));
  ExpectReplaySparesNewBlocks(later, {first(), second()});
}

TEST_F(DetectedCaptureTest, OneThatFailsGivesItsMemoryBack) {
  void* input = heap_.Allocate(kTouched.count(), first());
  {
    const GpuGraph graph(first());
    WriteTemporary(first());
    EXPECT_EQ(gpu().driver().StreamQuery(first()), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    EXPECT_EQ(ErrorOf([&] { heap_.Allocate(1, first()); }), MEMBROKER_ERROR_FAILED_PRECONDITION);
    heap_.Free(input, first());
  }
  EXPECT_TRUE(GraphBytesFallTo(Bytes()));
  WriteTemporary(first());
  heap_.Trim();
  EXPECT_EQ(Held(), Bytes());
}

TEST_F(DetectedCaptureTest, AnotherProcessGetsTheStreamsIdleMemoryOnceItEnds) {
  GpuClient peer(daemon().environment());
  peer.Do("connect", "work");
  heap_.Trim();
  heap_.Free(heap_.Allocate(kCap.count(), first()), first());
  std::jthread asker;
  GpuGraph graph(first());
  asker = std::jthread([&] { peer.Do("allocate", kCap, 30'000); });
  // The heap has been asked, and waits for the end of the capture.
  EXPECT_TRUE(Eventually([&] { return membroker::Parked(client_).pending() > 0; }));
  graph.End();
  asker.join();
  EXPECT_TRUE(Eventually([&] { return heap_.report().reserved_bytes == 0; }));
}

TEST_F(DetectedCaptureTest, TrimsFromAnotherThreadBreakNoneOfMany) {
  const std::jthread trimmer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      heap_.Trim();
      std::this_thread::yield();
    }
  });
  for (int round = 0; round < 50; ++round) {
    WriteTemporary(first());
    GpuGraph graph(first());
    WriteTemporary(first());
    graph.End();
    graph.Launch(first());
  }
  first_->Synchronize();
  EXPECT_EQ(heap_.report().quarantined_bytes, 0);
}

// StreamBackend::RecordUnlessCaptured relies on this.
TEST_F(DetectedCaptureTest, AnEventThatWasRecordedInOneCannotBeQueriedAfterIt) {
  void* block = heap_.Allocate(kTouched.count(), first());
  GpuGraph graph(first());
  gpu().Check(gpu().driver().EventRecord(event_, first()));
  gpu().Fill(block, kTouched, 1, first());
  graph.End();
  const CUresult result = gpu().driver().EventQuery(event_);
  EXPECT_TRUE(result == CUDA_ERROR_CAPTURED_EVENT || result == CUDA_ERROR_INVALID_VALUE) << result;
  gpu().Check(gpu().driver().EventRecord(event_, first()));
  EXPECT_EQ(gpu().driver().EventSynchronize(event_), CUDA_SUCCESS);
}

TEST_F(DetectedCaptureTest, NullMayStandForAThreadsOwnCapturingStream) {
  const membroker::Member legacy = heap_.Attach(nullptr);
  void* input = legacy.Allocate(kTouched.count());
  GpuGraph graph(CU_STREAM_PER_THREAD);
  for (void* block : {input, legacy.Allocate(kTouched.count())}) {
    gpu().Fill(block, kTouched, 1, CU_STREAM_PER_THREAD);
    legacy.Free(block);
  }
  graph.End();
  ExpectReplaySparesNewBlocks(graph, {nullptr});
}

TEST_F(DetectedCaptureTest, ARoutedStreamNeedsNoAnnouncement) {
  const membroker::Router router(client_);
  const membroker::Route route = router.default_job().Attach(first());
  router.Free(router.Allocate(kTouched.count(), first()), first());
  GpuGraph graph(first());
  void* temporary = router.Allocate(kTouched.count(), first());
  gpu().Fill(temporary, kTouched, 1, first());
  router.Free(temporary, first());
  graph.End();

  void* live = router.Allocate(kTouched.count(), first());
  gpu().Fill(live, kTouched, kLiveSeed, first());
  graph.Launch(first());
  EXPECT_EQ(gpu().Mismatches(live, kTouched, kLiveSeed, first()), 0);
  router.Free(live, first());
}

TEST_F(DetectedCaptureTest, ABufferInsideAParkedObjectDoesNotBreakIt) {
  if (TestBacking() != Backing::kIpc) GTEST_SKIP() << "a vmm buffer has to wait for the device";
  const membroker::Parked parked(client_);
  const Bytes held = Held();
  std::vector<membroker::Buffer> buffers;
  buffers.push_back(client_.Allocate(MiB(2).count()));
  GpuGraph graph(first());
  parked.ParkAfter(second(), std::move(buffers));
  parked.Drain();
  EXPECT_NO_THROW(graph.End());
  EXPECT_EQ(Held(), held);
}

}  // namespace
}  // namespace mb::test
