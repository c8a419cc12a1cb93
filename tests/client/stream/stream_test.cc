#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <future>
#include <optional>
#include <random>
#include <thread>

#include "client/stream/parked_queue.h"
#include "client/stream/submission.h"
#include "tests/client/stream/fake_stream_backend.h"
#include "tests/support/eventually.h"
#include "tests/support/printers.h"

namespace mb::stream {
namespace {

using test::Eventually;
using test::FakeStreamBackend;
using test::StreamNumber;

struct SwitchGate final : Gate {
  absl::StatusOr<bool> Passed() override {
    ++queries;
    if (query_fails) return absl::InternalError("no answer");
    return open.load();
  }
  absl::Status Wait() override {
    if (wait_fails) return absl::InternalError("the device is lost");
    open = true;
    return absl::OkStatus();
  }

  std::atomic<bool> open = false;
  std::atomic<bool> query_fails = false;
  std::atomic<bool> wait_fails = false;
  std::atomic<int> queries = 0;
};

Payload OnDrop(std::function<void()> action, bool blocks = false) {
  return {{nullptr, [action = std::move(action)](void*) { action(); }}, KiB(1), blocks};
}

class ParkedQueueTest : public testing::Test {
 protected:
  void TearDown() override {
    queue_.Drain();
    EXPECT_EQ(stream_backend_->counts().misuses, 0);
  }

  Payload Counted(bool blocks = false) {
    return OnDrop([this] { ++drops_; }, blocks);
  }

  // Keeps the background thread inside a payload for as long as the result lives.
  std::shared_ptr<std::promise<void>> OccupyThread() {
    auto hold = std::make_shared<std::promise<void>>();
    auto entered = std::make_shared<std::promise<void>>();
    std::future<void> inside = entered->get_future();
    queue_.Park(nullptr, OnDrop(
                             [entered, released = hold->get_future().share()] {
                               entered->set_value();
                               released.wait();
                             },
                             true));
    inside.wait();
    return hold;
  }

  const std::shared_ptr<FakeStreamBackend> stream_backend_ = std::make_shared<FakeStreamBackend>();
  Stream stream_ = StreamNumber(1);
  const std::shared_ptr<SwitchGate> gate_ = std::make_shared<SwitchGate>();
  std::atomic<int> drops_ = 0;
  ParkedQueue queue_;
};

TEST_F(ParkedQueueTest, SweepDropsOnlyWhatHasPassedAndDoesNotBlock) {
  const auto occupied = OccupyThread();
  queue_.Park(gate_, Counted());
  queue_.Park(gate_, Counted(/*blocks=*/true));
  EXPECT_EQ(queue_.Sweep(), 0);
  EXPECT_EQ(queue_.Counters().parked_bytes, KiB(3));

  gate_->open = true;
  EXPECT_EQ(queue_.Sweep(), 1);
  EXPECT_EQ(drops_, 1);
  EXPECT_EQ(queue_.Pending(), 2);
}

TEST_F(ParkedQueueTest, TheBackgroundThreadDropsWithoutAnyCall) {
  std::promise<std::thread::id> dropper;
  queue_.Park(gate_, OnDrop([&] { dropper.set_value(std::this_thread::get_id()); }, true));
  gate_->open = true;
  EXPECT_NE(dropper.get_future().get(), std::this_thread::get_id());
  EXPECT_TRUE(Eventually([&] { return queue_.Pending() == 0; }));
}

TEST_F(ParkedQueueTest, AFailedQueryStaysParkedUntilOneSucceeds) {
  gate_->open = gate_->query_fails = true;
  queue_.Park(gate_, Counted());
  ASSERT_TRUE(Eventually([&] { return gate_->queries > 3; }));
  EXPECT_EQ(queue_.Sweep(), 0);
  EXPECT_EQ(drops_, 0);

  gate_->query_fails = false;
  EXPECT_TRUE(Eventually([&] { return drops_ == 1; }));
}

TEST_F(ParkedQueueTest, DrainWaitsEvenIfTheQueryFails) {
  gate_->query_fails = true;
  queue_.Park(gate_, Counted(/*blocks=*/true));
  EXPECT_EQ(queue_.Drain(), 1);
  EXPECT_TRUE(gate_->open);
  EXPECT_EQ(drops_, 1);
}

TEST_F(ParkedQueueTest, DrainVisiblyLeaksWhatItCannotProve) {
  gate_->wait_fails = true;
  queue_.Park(gate_, Counted());
  testing::internal::CaptureStderr();
  EXPECT_EQ(queue_.Drain(), 0);
  EXPECT_NE(testing::internal::GetCapturedStderr().find("the device is lost"), std::string::npos);
  EXPECT_EQ(drops_, 0);
  EXPECT_EQ(queue_.Pending(), 0);
  EXPECT_EQ(queue_.Counters().leaked, 1);
  EXPECT_EQ(queue_.Counters().leaked_bytes, KiB(1));
}

TEST_F(ParkedQueueTest, APayloadMayParkSweepAndDrain) {
  queue_.Park(gate_, OnDrop([&] {
                queue_.Park(std::make_shared<SwitchGate>(), Counted());
                queue_.Sweep();
                queue_.Drain();
                queue_.Park(std::make_shared<SwitchGate>(), Counted());
              }));
  queue_.Drain();
  EXPECT_EQ(drops_, 2);
}

TEST_F(ParkedQueueTest, DrainWaitsForADropOnAnotherThread) {
  auto occupied = OccupyThread();
  queue_.Park(gate_, Counted());
  auto drain = std::async(std::launch::async, [&] {
    queue_.Drain();
    return queue_.Pending();
  });
  ASSERT_TRUE(Eventually([&] { return drops_ == 1; }));
  occupied.reset();
  EXPECT_EQ(drain.get(), 0);
}

TEST_F(ParkedQueueTest, PayloadsOutliveTheLastHandle) {
  ParkedQueue().Park(gate_, Counted());
  EXPECT_EQ(drops_, 0);
  gate_->open = true;
  EXPECT_TRUE(Eventually([&] { return drops_ == 1; }));
}

TEST_F(ParkedQueueTest, AForkedChildDropsNothingAndExits) {
  const auto occupied = OccupyThread();
  queue_.Park(gate_, Counted());
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    gate_->open = true;
    queue_.Park(nullptr, Counted());
    _exit(static_cast<int>(queue_.Sweep() + queue_.Drain()) + drops_);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST_F(ParkedQueueTest, ParkAfterFollowsOnlyTheWorkQueuedSoFar) {
  stream_backend_->Enqueue(stream_);
  ASSERT_TRUE(queue_.ParkAfter(stream_backend_, stream_, Counted()).ok());
  EXPECT_EQ(queue_.Sweep(), 0);
  stream_backend_->Finish(stream_);
  stream_backend_->Enqueue(stream_);
  EXPECT_TRUE(Eventually([&] { return drops_ == 1; }));
  EXPECT_EQ(stream_backend_->counts().waits, 0);
}

TEST_F(ParkedQueueTest, ParkAfterACapturingStreamLastsAsLongAsTheGraph) {
  Graph graph = stream_backend_->BeginCapture(stream_);
  ASSERT_TRUE(queue_.ParkAfter(stream_backend_, stream_, Counted()).ok());
  stream_backend_->EndCapture(stream_);
  queue_.Drain();
  EXPECT_EQ(drops_, 0);

  const auto occupied = OccupyThread();
  stream_backend_->DestroyGraph(graph);
  EXPECT_EQ(drops_, 0) << "the driver's thread must not run a payload's destructor";
  EXPECT_EQ(queue_.Sweep(), 1);
}

TEST_F(ParkedQueueTest, TheLegacyStreamIsFencedOnceTheCaptureIsOver) {
  const FakeStreamBackend::Work work = stream_backend_->Enqueue(nullptr);
  stream_backend_->SetCaptureState(nullptr, Capture::State::kImplicit);
  ASSERT_TRUE(queue_.ParkAfter(stream_backend_, nullptr, Counted()).ok());
  EXPECT_EQ(queue_.Sweep(), 0);
  stream_backend_->EndCapture(nullptr);
  EXPECT_EQ(queue_.Drain(), 1);
  EXPECT_TRUE(stream_backend_->Finished(work));
}

TEST_F(ParkedQueueTest, ADrainDuringACaptureLeavesTheLegacyStreamsPayloadsParked) {
  stream_backend_->SetCaptureState(nullptr, Capture::State::kImplicit);
  ASSERT_TRUE(queue_.ParkAfter(stream_backend_, nullptr, Counted()).ok());
  EXPECT_EQ(queue_.Drain(), 0);
  EXPECT_EQ(queue_.Pending(), 1);
  stream_backend_->EndCapture(nullptr);
  queue_.Drain();
  EXPECT_EQ(drops_, 1);
  EXPECT_EQ(queue_.Counters().leaked, 0);
}

TEST_F(ParkedQueueTest, AFailedCaptureLeaks) {
  stream_backend_->SetCaptureState(stream_, Capture::State::kInvalidated);
  EXPECT_FALSE(queue_.ParkAfter(stream_backend_, stream_, Counted()).ok());
  EXPECT_EQ(queue_.Counters().leaked, 1);
  EXPECT_EQ(drops_, 0);
}

TEST_F(ParkedQueueTest, ThreadsAtRandomDropEachPayloadOnceAndNeverEarly) {
  constexpr int kThreads = 4;
  constexpr int kEach = 500;
  std::atomic<int> early = 0;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int seed = 0; seed < kThreads; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      std::vector<std::shared_ptr<SwitchGate>> gates;
      for (int i = 0; i < kEach; ++i) {
        const auto gate = gates.emplace_back(std::make_shared<SwitchGate>());
        queue_.Park(gate,
                    OnDrop([&, gate] { ++(gate->open ? drops_ : early); }, random() % 2 == 0));
        gates[random() % gates.size()]->open = true;
        if (random() % 4 == 0) queue_.Sweep();
        if (random() % 50 == 0) queue_.Drain();
      }
    });
  }
  threads.clear();
  queue_.Drain();
  EXPECT_EQ(drops_, kThreads * kEach);
  EXPECT_EQ(early, 0);
  EXPECT_EQ(queue_.Counters().parked_bytes, Bytes());
}

class SubmissionTest : public ParkedQueueTest {
 protected:
  SubmissionTest() {
    submission_.emplace(stream_backend_, queue_, stream_);
    EXPECT_TRUE(submission_->Retain(Counted()).ok());
    EXPECT_TRUE(submission_->Retain(Lease(7)).ok());
  }

  AccessLease Lease(uint64_t id) {
    const auto end = [](void* ended, uint64_t own) {
      static_cast<std::vector<uint64_t>*>(ended)->push_back(own);
    };
    return {end, &ended_, id};
  }

  void ExpectReleased() {
    EXPECT_EQ(drops_, 1);
    EXPECT_EQ(ended_, std::vector<uint64_t>{7});
    EXPECT_EQ(queue_.Counters().submissions, 0);
  }
  void ExpectLeaked() {
    EXPECT_EQ(drops_, 0);
    EXPECT_TRUE(ended_.empty());
    EXPECT_EQ(queue_.Counters().leaked_bytes, KiB(1));
    EXPECT_EQ(queue_.Counters().submissions, 0);
  }

  std::vector<uint64_t> ended_;
  std::optional<Submission> submission_;
};

TEST_F(SubmissionTest, AnIdleStreamReleases) {
  EXPECT_EQ(queue_.Counters().submissions, 1);
  EXPECT_EQ(drops_, 0);
  submission_.reset();
  ExpectReleased();
  EXPECT_EQ(stream_backend_->counts().waits, 0);
}

TEST_F(SubmissionTest, ABusyStreamIsWaitedFor) {
  const FakeStreamBackend::Work work = stream_backend_->Enqueue(stream_);
  bool finished_first = false;
  ASSERT_TRUE(
      submission_->Retain(OnDrop([&] { finished_first = stream_backend_->Finished(work); })).ok());
  submission_.reset();
  EXPECT_TRUE(finished_first);
  ExpectReleased();
}

TEST_F(SubmissionTest, AFaultedStreamLeaks) {
  stream_backend_->Fault(stream_);
  submission_.reset();
  ExpectLeaked();
}

TEST_F(SubmissionTest, ACapturingStreamLeaksAllButWhatWasRecorded) {
  Graph graph = stream_backend_->BeginCapture(stream_);
  std::atomic<bool> recorded_dropped = false;
  ASSERT_TRUE(submission_->Record(OnDrop([&] { recorded_dropped = true; })).ok());
  EXPECT_EQ(submission_->Finish().code(), absl::StatusCode::kFailedPrecondition);
  ExpectLeaked();

  queue_.Drain();
  EXPECT_FALSE(recorded_dropped);
  stream_backend_->DestroyGraph(graph);
  queue_.Drain();
  EXPECT_TRUE(recorded_dropped);
}

TEST_F(SubmissionTest, CompleteReleasesAtOnceAndEndsRetaining) {
  stream_backend_->Enqueue(stream_);
  submission_->Complete();
  ExpectReleased();
  for (const absl::Status& status :
       {submission_->Retain(Counted()), submission_->Retain(Lease(8)), submission_->Record({})}) {
    EXPECT_EQ(status.code(), absl::StatusCode::kFailedPrecondition);
  }
  submission_.reset();
  EXPECT_EQ(stream_backend_->counts().calls, 0);
}

TEST_F(SubmissionTest, AnEmptyOneAsksNothingOfItsStream) {
  stream_backend_->Fault(stream_);
  EXPECT_TRUE(Submission(stream_backend_, queue_, stream_).Finish().ok());
  EXPECT_EQ(stream_backend_->counts().calls, 0);
  submission_->Complete();
}

TEST_F(SubmissionTest, APayloadThatBlocksIsLeftToTheBackgroundThread) {
  auto occupied = OccupyThread();
  ASSERT_TRUE(submission_->Retain(Counted(/*blocks=*/true)).ok());
  submission_->Complete();
  EXPECT_EQ(drops_, 1);
  occupied.reset();
  EXPECT_TRUE(Eventually([&] { return drops_ == 2; }));
}

}  // namespace
}  // namespace mb::stream
