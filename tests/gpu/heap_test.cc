// The heap through the public library, with kernels on its blocks.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "tests/gpu/client.h"
#include "tests/gpu/heap_fixture.h"

namespace mb::test {
namespace {

using membroker::Heap;
using membroker::Member;

// With its streams attached, and unattached.
class StreamOrderTest : public HeapTest, public testing::WithParamInterface<bool> {
 protected:
  Member MaybeAttach(const GpuStream& stream) {
    return GetParam() ? heap_.Attach(stream.get()) : Member();
  }
};

INSTANTIATE_TEST_SUITE_P(, StreamOrderTest, testing::Bool(),
                         [](const auto& run) { return run.param ? "Attached" : "Unattached"; });

TEST_P(StreamOrderTest, ABlockUnderAKernelGoesToNoOtherStreamUntilItEnds) {
  const GpuStream writer;
  const GpuStream other;
  const Member members[] = {MaybeAttach(writer), MaybeAttach(other)};
  void* block = FreeUnderKernel(MiB(64), writer.get());

  void* while_there_is_room = heap_.Allocate(MiB(64).count(), other.get());
  EXPECT_TRUE(while_there_is_room != block || Idle(writer));
  void* at_the_cap = heap_.Allocate(MiB(64).count(), other.get());
  EXPECT_TRUE(at_the_cap == block || while_there_is_room == block);
  gpu().Fill(block, kTouched, 2, other.get());
  other.Synchronize();
  EXPECT_TRUE(Idle(writer));
  EXPECT_EQ(gpu().Mismatches(block, kTouched, 2, other.get()), 0);
}

TEST_P(StreamOrderTest, ABlockUnderAKernelGoesToNoOtherProcessUntilItEnds) {
  GpuClient peer(daemon().environment());
  peer.Do("connect", "work");
  const GpuStream writer;
  const Member member = MaybeAttach(writer);
  FreeUnderKernel(kCap, writer.get());

  peer.Do("allocate", kCap, 30'000);
  EXPECT_TRUE(Idle(writer));
  EXPECT_TRUE(Eventually([&] { return heap_.report().reserved_bytes == 0; }));
}

TEST_P(StreamOrderTest, AGraphReplaysAfterItsTemporariesWereFreedAndTheHeapTrimmed) {
  const GpuStream stream;
  const GpuStream other;
  const Member member = MaybeAttach(stream);
  void* counter = NewCounter(stream);
  heap_.Free(heap_.Allocate(1024, stream.get()), stream.get());

  if (member) member.BeginCapture();
  std::optional<GpuGraph> graph(stream.get());
  uint32_t seed = 0;
  for (const Bytes size : {MiB(4), KiB(64), MiB(3), KiB(100)}) {
    void* temporary = heap_.Allocate(size.count(), stream.get());
    gpu().Fill(temporary, kTouched, ++seed, stream.get());
    CountMismatches(temporary, kTouched, seed, counter, stream.get());
    heap_.Free(temporary, stream.get());
    std::thread([&] { heap_.Trim(); }).join();
  }
  graph->End([&](CUgraph captured) {
    if (member) member.EndCapture(captured);
  });
  heap_.Trim();
  EXPECT_EQ(Bytes(heap_.report().graph_bytes), MiB(4));

  // These would take the temporaries' place if they could.
  std::vector<void*> rivals;
  for (const Bytes size : {MiB(4), KiB(64)}) {
    for (CUstream on : {stream.get(), other.get()}) {
      gpu().Fill(rivals.emplace_back(heap_.Allocate(size.count(), on)), kTouched, 99, on);
    }
  }
  for (int replay = 0; replay < 1000; ++replay) graph->Launch(stream.get());
  stream.Synchronize();
  other.Synchronize();
  EXPECT_TRUE(gpu().IsZero(counter, Bytes(4)));
  for (void* rival : rivals) {
    EXPECT_EQ(gpu().Mismatches(rival, kTouched, 99, stream.get()), 0);
    heap_.Free(rival, stream.get());
  }

  heap_.Free(counter, stream.get());
  graph.reset();
  EXPECT_TRUE(Eventually([&] { return heap_.report().graph_bytes == 0; }));
  heap_.Trim();
  EXPECT_EQ(Held(), Bytes());
}

TEST_P(StreamOrderTest, ARefusedHeapWaitsForItsIdleSegmentsAndServesTheWholeCap) {
  const GpuStream stream;
  const Member member = MaybeAttach(stream);
  FreeUnderKernel(MiB(64), stream.get());
  EXPECT_NE(heap_.Allocate(kCap.count(), stream.get()), nullptr);
  EXPECT_EQ(Held(), kCap);
}

TEST_F(HeapTest, ARequestDoesNotQueueWhileAnotherStreamHasRoomForIt) {
  const GpuStream first;
  const GpuStream second;
  const Member member = heap_.Attach(first.get());
  member.Free(member.Allocate(kCap.count()));
  member.Allocate(MiB(8).count());
  EXPECT_NE(heap_.Allocate(MiB(8).count(), second.get(), membroker::kForever), nullptr);
  EXPECT_EQ(heap_.report().growths, 1);
}

TEST_F(HeapTest, EightStreamsAtRandomNeverCorruptEachOthersPatterns) {
  struct Block {
    void* data;
    Bytes size;
    uint32_t seed;
  };
  const std::deque<GpuStream> streams(8);
  void* counter = NewCounter(streams[0]);
  std::mutex mutex;
  std::vector<Block> handed_over;
  std::atomic<uint32_t> seeds = 0;
  std::atomic<int> verified = 0;

  const auto work = [&](unsigned number) {
    CUstream stream = streams[number].get();
    const Member member = number < 6 ? heap_.Attach(stream) : Member();
    std::mt19937 random(number);
    std::vector<Block> own;
    const auto retire = [&](std::vector<Block>& blocks) {
      std::swap(blocks[random() % blocks.size()], blocks.back());
      CountMismatches(blocks.back().data, blocks.back().size, blocks.back().seed, counter, stream);
      heap_.Free(blocks.back().data, stream);
      blocks.pop_back();
      ++verified;
    };
    for (int step = 0; step < (on_stand_in() ? 150 : 1500); ++step) {
      const Bytes size = KiB(1 + random() % (random() % 8 == 0 ? 3000 : 100));
      Block block{nullptr, size, ++seeds};
      if (ErrorOf([&] { block.data = heap_.Allocate(size.count(), stream); }) == MEMBROKER_OK) {
        gpu().SpinFill(block.data, size, block.seed, std::chrono::microseconds(random() % 100),
                       stream);
        own.push_back(block);
      }
      while (own.size() > random() % 8) retire(own);
      if (random() % 64 == 0) heap_.Trim();
      if (random() % 8 != 0 || own.empty()) continue;
      streams[number].Synchronize();
      const std::lock_guard lock(mutex);
      if (!handed_over.empty()) retire(handed_over);
      handed_over.push_back(own.back());
      own.pop_back();
    }
    while (!own.empty()) retire(own);
    streams[number].Synchronize();
  };
  std::vector<std::jthread> threads;
  for (unsigned number = 0; number < streams.size(); ++number) threads.emplace_back(work, number);
  threads.clear();
  EXPECT_TRUE(gpu().IsZero(counter, Bytes(4)));
  EXPECT_GT(verified, seeds * 0.9) << "most allocations should have been granted";
}

TEST_F(HeapTest, AStreamIsNotMistakenForTheOneWhoseHandleItGets) {
  std::optional<GpuStream> stream(std::in_place);
  FreeUnderKernel(MiB(64), stream->get());
  stream.emplace();
  void* next = heap_.Allocate(MiB(64).count(), stream->get());
  gpu().Fill(next, kTouched, 2, stream->get());
  gpu().Check(gpu().driver().CtxSynchronize());
  EXPECT_EQ(gpu().Mismatches(next, kTouched, 2, stream->get()), 0);
}

TEST_F(HeapTest, EachThreadHasItsOwnPerThreadStream) {
  const Member member = heap_.Attach(CU_STREAM_PER_THREAD);
  FreeUnderKernel(MiB(64), CU_STREAM_PER_THREAD);
  const Driver& driver = gpu().driver();
  void* next = nullptr;
  std::thread([&] {
    next = member.Allocate(MiB(64).count());
    CUcontext current = nullptr;
    EXPECT_EQ(driver.CtxGetCurrent(&current), CUDA_SUCCESS);
    EXPECT_EQ(current, nullptr) << "the heap left its context current";
    gpu().Fill(next, kTouched, 2, CU_STREAM_PER_THREAD);
    gpu().Check(gpu().driver().StreamSynchronize(CU_STREAM_PER_THREAD));
  }).join();
  gpu().Check(gpu().driver().CtxSynchronize());
  EXPECT_EQ(gpu().Mismatches(next, kTouched, 2), 0);
}

TEST_F(HeapTest, OtherStreamsAreServedWhileOneCaptures) {
  const GpuStream capturing(CU_STREAM_DEFAULT);
  const GpuStream other;
  void* on_legacy = heap_.Allocate(1024, nullptr);
  GpuGraph graph(capturing.get());
  heap_.Free(on_legacy, nullptr);
  heap_.Free(heap_.Allocate(MiB(8).count(), other.get()), other.get());
  EXPECT_EQ(Bytes(heap_.Trim()), MiB(8));
  graph.End();
  EXPECT_EQ(Bytes(heap_.Trim()), MiB(2));
}

TEST_F(HeapTest, TheWarmPathCallsNeitherTheDaemonNorTheDriverButForTheCaptureCheck) {
  const GpuStream stream;
  const auto driver_calls = [&](const char* name) {
    return on_stand_in() ? FakeCuda::ForThisProcess().Calls(getpid(), name) : 0;
  };
  for (const bool skip : {false, true}) {
    const Member member = heap_.Attach(stream.get(), {.skip_capture_check = skip});
    for (const uint64_t size : {1 << 24, 1}) member.Free(member.Allocate(size));
    const uint64_t calls = driver_calls("");
    const uint64_t checks = driver_calls("cuStreamIsCapturing");
    uint64_t expected = 0;
    daemon().Signal(SIGSTOP);
    for (uint64_t size = 1; size < 1 << 24; size = size * 3 / 2 + 1) {
      member.Free(member.Allocate(size));
      heap_.Free(heap_.Allocate(size, stream.get()));
      heap_.Free(member.Allocate(size, stream.get()), stream.get());
      if (on_stand_in() && !skip) expected += 6;
    }
    daemon().Signal(SIGCONT);
    EXPECT_EQ(driver_calls("") - calls, expected);
    EXPECT_EQ(driver_calls("cuStreamIsCapturing") - checks, expected);
  }
  EXPECT_EQ(heap_.report().growth_requests, 2);
}

// As a library does that was built with per-thread default streams.
TEST_F(HeapTest, ThreadsThatPassNullForTheirOwnStreamsNeverShareABusyBlock) {
  const Member member = heap_.Attach(nullptr);
  void* block = member.Allocate(kTouched.count());
  gpu().SpinFill(block, kTouched, 1, kKernelTime, CU_STREAM_PER_THREAD);
  member.Free(block);
  std::thread([&] {
    EXPECT_EQ(member.Allocate(kTouched.count()), block);
    gpu().Fill(block, kTouched, 2, CU_STREAM_PER_THREAD);
    gpu().Check(gpu().driver().StreamSynchronize(CU_STREAM_PER_THREAD));
  }).join();
  gpu().Check(gpu().driver().CtxSynchronize());
  EXPECT_EQ(gpu().Mismatches(block, kTouched, 2), 0);
}

TEST_F(HeapTest, BadArgumentsAreRefusedAndChangeNothing) {
  const Member member = heap_.Attach(nullptr);
  void* block = member.Allocate(1);
  member.Free(block);
  for (const std::function<void()>& call : std::initializer_list<std::function<void()>>{
           [&] { member.Free(block); }, [&] { heap_.Free(this); }, [] { Member().Allocate(1); },
           [] { Heap().Free(nullptr); }, [&] { heap_.OpenScope().Allocate(1); },
           [&] { heap_.Attach(nullptr, {.max = membroker::Size::Share(1'000'001)}); },
           [&] { heap_.Attach(nullptr, {.name = std::string(129, 'n')}); }}) {
    EXPECT_EQ(ErrorOf(call), MEMBROKER_ERROR_INVALID_ARGUMENT);
  }
  EXPECT_EQ(membroker_member_allocate(member.get(), 1, 0, nullptr),
            MEMBROKER_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(member.Allocate(0), nullptr);
  for (const uint64_t size : {kCap.count() + 1, uint64_t{1} << 63, UINT64_MAX}) {
    EXPECT_EQ(ErrorOf([&] { member.Allocate(size); }), MEMBROKER_ERROR_OUT_OF_MEMORY);
  }
  EXPECT_EQ(heap_.report().used_bytes, 0);
}

TEST_F(HeapTest, AForkedChildIsRefusedEvenOnTheWarmPath) {
  const Member member = heap_.Attach(nullptr);
  void* block = member.Allocate(1);
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = ErrorOf([&] { member.Allocate(1); }) == MEMBROKER_ERROR_FORKED &&
                         ErrorOf([&] { member.Free(block); }) == MEMBROKER_ERROR_FORKED;
    heap_ = {};
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(Held(), MiB(2));
}

TEST_F(HeapTest, MembersAndScopesReportTheirRefusals) {
  daemon().CliOutput({"domain", "set", "tiles", "--kind", "cache"});
  const auto cache = membroker::Client::Connect({.socket = daemon().socket(), .domain = "tiles"});
  const Heap cache_heap(cache);
  const Member limits[] = {heap_.Attach(nullptr, {.max = 4096, .name = "scan"}),
                           cache_heap.OpenScope({.max = 4096})};
  for (const Member& limit : limits) {
    limit.Allocate(4000, nullptr);
    EXPECT_THROW(limit.Allocate(1, nullptr), membroker::OutOfMemory);
    EXPECT_EQ(limit.report().refusals, 1);
    EXPECT_EQ(limit.report().peak_used_bytes, 4096);
  }
  const std::vector<EventRecord> failures = daemon().Failures();
  ASSERT_EQ(failures.size(), 2);
  EXPECT_EQ(failures[0].source, "reservation_limit");
  EXPECT_EQ(failures[1].source, "allocation_limit");
  EXPECT_TRUE(Eventually([&] {
    return daemon().CliOutput({"status", "--json"}).find("\"scan\"") != std::string::npos;
  }));
}

TEST_F(HeapTest, AFailureCallbackMayFreeAMembersBlocks) {
  const Member member = heap_.Attach(nullptr, {.max = 4096});
  void* spilled = member.Allocate(4096);
  client_.OnFailure([&](const membroker::FailureInfo&) {
    member.Free(spilled);
    return membroker::kRetry;
  });
  EXPECT_EQ(member.Allocate(4096), spilled);
}

TEST(HostHeapTest, BlocksAreRealMemoryAndWhatIsTooSmallIsNotHeldBesideThem) {
  const TestDaemon daemon;
  const auto client = membroker::Client::Connect({.socket = daemon.socket()});
  const Heap heap(client);
  const Member member = heap.Attach(nullptr);
  for (const Bytes size : {MiB(100), MiB(200)}) {
    auto* block = static_cast<char*>(member.Allocate(size.count()));
    block[0] = block[size.count() - 1] = 1;
    member.Free(block);
  }
  EXPECT_EQ(Bytes(client.GetUsage().peak_bytes), MiB(200));
}

}  // namespace
}  // namespace mb::test
