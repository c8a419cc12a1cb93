// How a worker's samples tell memory outside the broker from the daemon's own segments.

#include "daemon/device/worker.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "tests/support/eventually.h"
#include "tests/support/printers.h"

namespace mb::device {
namespace {

// A device of 8 GiB, of which another process has 1 GiB and the daemon's context 500 MiB.
class ScriptedDevice final : public Device {
 public:
  ScriptedDevice() : Device({.total = GiB(8), .context = MiB(500)}) {}

  absl::Status Start(Backing /*default_backing*/) override { return absl::OkStatus(); }
  absl::StatusOr<Memory> Allocate(Bytes size, Backing /*backing*/) override {
    own_ += size;
    return Memory{.handle = size.count()};
  }
  absl::Status Release(Memory memory) override {
    own_ -= Bytes(memory.handle);
    return absl::OkStatus();
  }
  absl::StatusOr<MemoryReading> Read() override {
    before_reading();
    const Bytes own = own_ + (has_context ? info().context : Bytes());
    MemoryReading reading{GiB(7) - own, {{1, GiB(1)}, {own_pid, own}}, has_context};
    after_reading();
    return reading;
  }

  std::function<void()> before_reading = [] {};
  std::function<void()> after_reading = [] {};
  uint32_t own_pid = getpid();
  bool has_context = true;

 private:
  Bytes own_;
};

class WorkerSamplingTest : public testing::Test {
 protected:
  void Create(uint64_t key, Bytes size) {
    worker_.Create({{ChargeId{key}, size}}, Backing::kIpc,
                   [this](const absl::Status&) { ++done_; });
    AwaitWorker();
  }
  void Release(uint64_t key) {
    worker_.Release(ChargeId{key}, nullptr, [this](const absl::Status&) { ++done_; });
    AwaitWorker();
  }
  void AwaitWorker() {
    ASSERT_TRUE(test::Eventually([this] { return done_.exchange(0) == 1; }));
  }

  ScriptedDevice device_;
  std::atomic<int> done_ = 0;
  Worker worker_{device_, /*on_stranded=*/nullptr};
};

TEST_F(WorkerSamplingTest, LeavesTheDaemonsSegmentsOutOfTheTotalAndOfItsOwnEntry) {
  Create(1, GiB(2));
  const core::DeviceSample sample = worker_.Sample().value();
  EXPECT_EQ(sample.used, GiB(1) + MiB(500));
  ASSERT_EQ(sample.processes.size(), 2U);
  EXPECT_EQ(sample.processes[0].bytes, GiB(1));
  EXPECT_EQ(sample.processes[1].bytes, MiB(500));
}

TEST_F(WorkerSamplingTest, ASegmentThatComesAndGoesDuringAReadingIsNotUnmanaged) {
  device_.before_reading = [this] { Create(1, GiB(2)); };
  device_.after_reading = [this] { Release(1); };
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(500));
}

TEST_F(WorkerSamplingTest, ARaceUnderReportsOnlyOnce) {
  Create(1, MiB(100));
  device_.before_reading = [this] { Release(1); };
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(400));
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(500));
}

TEST_F(WorkerSamplingTest, ALargeReleaseDuringAReadingHidesNothing) {
  Create(1, GiB(4));
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(500));
  device_.before_reading = [this] { Release(1); };
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(500));
}

TEST_F(WorkerSamplingTest, ARaceDoesNotHideTheDaemonsNewContext) {
  device_.has_context = false;
  EXPECT_TRUE(worker_.Sample().value().lacks_daemon_context);
  device_.has_context = true;
  device_.after_reading = [this] { Create(1, GiB(2)); };
  const core::DeviceSample sample = worker_.Sample().value();
  EXPECT_FALSE(sample.lacks_daemon_context);
  EXPECT_EQ(sample.used, GiB(1) + MiB(500));
}

TEST_F(WorkerSamplingTest, PidsOfAnotherNamespaceAreLeftOut) {
  ++device_.own_pid;
  const core::DeviceSample sample = worker_.Sample().value();
  EXPECT_EQ(sample.used, GiB(1) + MiB(500));
  EXPECT_TRUE(sample.processes.empty());
}

}  // namespace
}  // namespace mb::device
