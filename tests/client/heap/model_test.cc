// Random use of a heap, checked against a plain record of who last had each address.

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <thread>
#include <tuple>
#include <vector>

#include "tests/client/heap/heap_fixture.h"

namespace mb::heap {
namespace {

using stream::Stream;
using test::StreamNumber;
using Work = test::FakeStreamBackend::Work;

uint64_t RandomSize(std::mt19937& random, unsigned most_bits) {
  return 1 + random() % (uint64_t{1} << (4 + random() % (most_bits - 3)));
}

class ModelTest : public test::HeapFixture,
                  public testing::WithParamInterface<std::tuple<Backing, int>> {
 protected:
  struct Block {
    uintptr_t start = 0;
    uintptr_t end = 0;
    Work work;                      // The last, once it is freed.
    stream::Graph graph = nullptr;  // In whose capture it was allocated or freed.
    std::vector<Range> pieces;      // The memory behind it.
    bool Overlaps(const Block& other) const {
      return std::ranges::any_of(pieces, [&](Range a) {
        return std::ranges::any_of(
            other.pieces, [&](Range b) { return a.address < b.end() && b.address < a.end(); });
      });
    }
  };

  ModelTest() : HeapFixture(std::get<Backing>(GetParam())) {
    source_->on_unmap = [this](Range range) {
      const Block whole{.pieces = {range}};
      const std::lock_guard lock(mutex_);
      for (const Block& block : live_) EXPECT_FALSE(block.Overlaps(whole));
      for (const Block& block : of_graphs_) EXPECT_FALSE(block.Overlaps(whole));
      for (const Block& block : freed_) {
        EXPECT_TRUE(!block.Overlaps(whole) || stream_backend_->Finished(block.work));
      }
    };
  }

  void TearDown() override {
    std::unique_lock lock(mutex_);
    live_.clear();
    lock.unlock();
    HeapFixture::TearDown();
  }

  // Returns null if it was refused.
  void* Take(Stream stream, uint64_t bytes, stream::Graph graph = nullptr) {
    const absl::StatusOr<void*> result = heap_->Allocate(bytes, stream);
    const uint64_t size = RoundUp(Bytes(bytes), Bytes(kGranule)).count();
    if (!result.ok()) {
      EXPECT_EQ(result.status().code(), absl::StatusCode::kResourceExhausted);
      return nullptr;
    }
    const auto start = reinterpret_cast<uintptr_t>(*result);
    EXPECT_EQ(start % kGranule, 0);
    EXPECT_TRUE(source_->Covers(start, size));
    const Block taken{start, start + size, {}, graph, source_->PiecesOf({start, size})};
    const std::lock_guard lock(mutex_);
    for (const Block& block : live_) EXPECT_FALSE(block.Overlaps(taken));
    for (const Block& block : of_graphs_) {
      EXPECT_TRUE(!block.Overlaps(taken) || block.graph == graph);
    }
    std::erase_if(freed_,
                  [&](const Block& block) { return stream_backend_->Finished(block.work); });
    for (const Block& block : freed_) {
      EXPECT_TRUE(!block.Overlaps(taken) ||
                  (!graph && stream_backend_->Follows(stream, block.work)));
    }
    live_.push_back(taken);
    return *result;
  }

  void Give(size_t index, Stream stream, stream::Graph capture = nullptr) {
    std::unique_lock lock(mutex_);
    Block block = live_[index];
    live_.erase(live_.begin() + static_cast<ptrdiff_t>(index));
    if (capture == nullptr) {
      // As a program must, make earlier work on these addresses come before the free.
      for (const Block& old : freed_) {
        if (old.Overlaps(block) && !stream_backend_->Follows(stream, old.work)) FinishEverything();
      }
      block.work = stream_backend_->Enqueue(stream);
      freed_.push_back(block);
    }
    if (block.graph != nullptr) of_graphs_.push_back(block);
    lock.unlock();
    Free(reinterpret_cast<void*>(block.start), stream);
  }

  void FinishEverything() {
    for (int i = 0; i < kStreams; ++i) stream_backend_->Finish(StreamNumber(i));
  }

  void Capture(int number) {
    Stream stream = StreamNumber(number);
    const std::optional<Member>& member = members_[number];
    const bool announced = member && random_() % 2 == 0;
    EXPECT_TRUE(!announced || member->BeginCapture().ok());
    stream::Graph graph = graphs_.emplace_back(stream_backend_->BeginCapture(stream));
    for (int i = 0; i < 6; ++i) {
      if (Take(stream, RandomSize(random_, 23), graph) != nullptr && random_() % 3 != 0) {
        Give(live_.size() - 1, stream, graph);
      }
      if (random_() % 4 == 0) TrimAll(false);
    }
    stream_backend_->EndCapture(stream);
    EXPECT_TRUE(!announced || member->EndCapture(graph).ok());
  }

  void DestroyOldestGraph() {
    stream::Graph graph = graphs_.front();
    graphs_.erase(graphs_.begin());
    std::unique_lock lock(mutex_);
    std::erase_if(of_graphs_, [&](const Block& block) { return block.graph == graph; });
    for (Block& block : live_) {
      if (block.graph == graph) block.graph = nullptr;
    }
    lock.unlock();
    stream_backend_->DestroyGraph(graph);
  }

  void Step() {
    const int number = static_cast<int>(random_() % kStreams);
    Stream stream = StreamNumber(number);
    const unsigned roll = random_() % 100;
    if (roll < 45) {
      Take(stream, RandomSize(random_, 26));
    } else if (roll < 87) {
      if (!live_.empty()) Give(random_() % live_.size(), stream);
    } else if (roll < 92) {
      stream_backend_->Finish(stream);
    } else if (roll < 94) {
      heap_->Trim(MiB(random_() % 200), random_() % 4 == 0);
    } else if (roll < 97 && members_[number]) {
      members_[number].reset();
    } else if (roll < 97) {
      members_[number].emplace(Attach(stream));
    } else if (roll < 98) {
      Capture(number);
    } else if (!graphs_.empty()) {
      DestroyOldestGraph();
    }
  }

  static constexpr int kStreams = 5;

  std::mt19937 random_{static_cast<unsigned>(std::get<int>(GetParam()))};
  std::array<std::optional<Member>, kStreams> members_;
  std::vector<stream::Graph> graphs_;
  std::mutex mutex_;  // Segments are released on the background thread too.
  std::vector<Block> live_;
  std::vector<Block> freed_;
  std::vector<Block> of_graphs_;
};

INSTANTIATE_TEST_SUITE_P(, ModelTest, testing::Combine(test::kBackings, testing::Range(0, 12)),
                         [](const auto& run) {
                           return test::Label(std::get<Backing>(run.param)) +
                                  std::to_string(std::get<int>(run.param));
                         });

TEST_P(ModelTest, NoOverlapNoEarlyReuseAndEverythingGoesBack) {
  if (std::get<int>(GetParam()) % 2 == 0) source_->cap = MiB(160);
  for (int step = 0; step < 2500 && !HasFailure(); ++step) {
    Step();
    uint64_t used = 0;
    for (const Block& block : live_) used += block.end - block.start;
    ASSERT_EQ(Used(), Bytes(used)) << "at step " << step;
  }
  while (!graphs_.empty()) DestroyOldestGraph();
  while (!live_.empty()) Give(0, a_);
  queue_.Drain();
  TrimAll();
  const HeapReport report = heap_->Report();
  EXPECT_EQ(report.graph + report.quarantined + report.usage.reserved_current, Bytes());
  EXPECT_EQ(source_->held(), Bytes());
}

// Those frees record one fence again and again, without the heap's lock.
TEST_P(ModelTest, AnUnattachedStreamsWorkIsCoveredWhileAnotherThreadTrims) {
  const std::jthread trimmer([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::yield()) TrimAll(/*wait=*/false);
  });
  for (int step = 0; step < 400 && !HasFailure(); ++step) {
    Stream stream = StreamNumber(step / 50 % 2);
    Take(stream, RandomSize(random_, 24));
    if (live_.size() > 3) Give(random_() % live_.size(), stream);
    if (random_() % 16 == 0) stream_backend_->Finish(stream);
  }
}

// With one segment that fills the cap, the model knows every gap. Among chunks, all that are not
// in use are one gap.
TEST_P(ModelTest, IsRefusedOnlyIfNoGapIsLargeEnough) {
  source_->cap = MiB(64);
  for (int i = 0; i < 3; ++i) members_[i].emplace(Attach(StreamNumber(i)));
  const auto base = reinterpret_cast<uintptr_t>(Take(a_, MiB(2).count()));
  for (int step = 0; step < 1500 && !HasFailure(); ++step) {
    Stream stream = StreamNumber(random_() % kStreams);
    const uint64_t size = RandomSize(random_, 24);
    if (random_() % 5 < 2 && live_.size() > 1) {
      Give(1 + random_() % (live_.size() - 1), stream);
    } else if (Take(stream, size) != nullptr) {
      continue;
    } else if (backing_ == Backing::kVmm) {
      const uint64_t chunk = kSegmentUnit.count();
      std::set<uintptr_t> in_use;
      for (const Block& block : live_) {
        for (const Range piece : block.pieces) {
          for (uintptr_t i = piece.address / chunk; i * chunk < piece.end(); ++i) in_use.insert(i);
        }
      }
      EXPECT_LT(MiB(64).count() - in_use.size() * chunk, size);
    } else {
      std::vector<Block> sorted = live_;
      sorted.push_back({base + MiB(64).count()});
      std::sort(sorted.begin(), sorted.end(),
                [](const Block& a, const Block& b) { return a.start < b.start; });
      for (size_t i = 1; i < sorted.size(); ++i)
        EXPECT_LT(sorted[i].start - sorted[i - 1].end, size);
    }
  }
}

TEST_P(ModelTest, LargeBlocksOfOneStreamNeverOverlapHoweverTheyAreStitched) {
  if (std::get<int>(GetParam()) % 2 == 0) source_->cap = MiB(600);
  members_[1].emplace(Attach(a_));
  int stitched = 0;
  for (int step = 0; step < 1500 && !HasFailure(); ++step) {
    if (random_() % 50 == 0) heap_->Trim(MiB(random_() % 100), random_() % 2 == 0);
    if (random_() % 24 < live_.size()) {
      Give(random_() % live_.size(), random_() % 20 == 0 ? b_ : a_);
    } else if (Take(a_, 1 + random_() % MiB(100).count()) != nullptr) {
      stitched += live_.back().pieces.size() > 1 ? 1 : 0;
    }
  }
  EXPECT_EQ(stitched > 0, backing_ == Backing::kVmm);
}

TEST_P(ModelTest, ARepeatedWorkloadSoonMakesNoCalls) {
  const Member member = Attach(a_, {.skip_capture_check = true});
  std::vector<uint64_t> sizes(60);
  for (uint64_t& size : sizes) size = RandomSize(random_, 28);
  const auto repeat = [&] {
    std::vector<void*> kept;
    for (const uint64_t size : sizes) {
      void* scratch = Allocate(member, Bytes(2 * size));
      kept.push_back(Allocate(member, Bytes(size)));
      Free(scratch, a_);
    }
    for (void* block : kept) Free(block, a_);
    queue_.Drain();
    return stream_backend_->counts().calls + stream_backend_->counts().capture_checks +
           heap_->source_calls().growth_requests;
  };
  for (int i = 0; i < 4; ++i) repeat();
  const uint64_t calls = repeat();
  EXPECT_EQ(repeat(), calls);
}

using HeapLoadTest = test::EachBackingTest;
MB_ON_EACH_BACKING(HeapLoadTest);

TEST_P(HeapLoadTest, ManyLiveBlocksAreAllFoundAgain) {
  const Member member = Attach(a_);
  std::vector<void*> blocks(100'000);
  for (void*& block : blocks) block = Allocate(member, Bytes(256));
  EXPECT_LT(heap_->source_calls().growths, 15);
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937(1));
  for (void* block : blocks) ASSERT_TRUE(member.TryFree(block));
  TrimAll();
  EXPECT_EQ(source_->held(), Bytes());
}

TEST_P(HeapLoadTest, ThreadsNeverShareABlockWhileAnotherTrims) {
  source_->cap = MiB(96);
  std::mutex mutex;
  std::map<uintptr_t, uintptr_t> live;
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    Stream stream = StreamNumber(seed);
    std::optional<Member> member;
    for (int i = 0; i < 4000; ++i) {
      if (i % 500 == 0) member.emplace(Attach(stream));
      if (i % 500 == 400) member.reset();
      const uint64_t size = RandomSize(random, 22);
      const absl::StatusOr<void*> block = heap_->Allocate(size, stream);
      std::unique_lock lock(mutex);
      if (block.ok()) {
        const auto start = reinterpret_cast<uintptr_t>(*block);
        const auto after = live.lower_bound(start + size);
        EXPECT_TRUE(after == live.begin() || std::prev(after)->second <= start);
        EXPECT_TRUE(source_->Covers(start, size));
        live[start] = start + size;
      }
      if (live.size() < 40) continue;
      const uintptr_t anyones =
          live.extract(std::next(live.begin(), static_cast<int>(random() % 40))).key();
      lock.unlock();
      FreeBusy(reinterpret_cast<void*>(anyones), stream);
      if (random() % 8 == 0) stream_backend_->Finish(stream);
    }
  };
  {
    const std::jthread trimmer([&](const std::stop_token& stop) {
      heap_->WatchIdle([] {});
      while (!stop.stop_requested()) {
        TrimAll(/*wait=*/false);
        EXPECT_LE(Used(), MiB(96));
        std::this_thread::yield();
      }
    });
    std::vector<std::jthread> threads;
    for (unsigned seed = 1; seed <= 6; ++seed) threads.emplace_back(work, seed);
  }
  for (const auto& [start, end] : live) Free(reinterpret_cast<void*>(start), a_);
  EXPECT_EQ(Used(), Bytes());
  TrimAll();
  EXPECT_EQ(source_->held(), Bytes());
}

}  // namespace
}  // namespace mb::heap
