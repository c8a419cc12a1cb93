// What the daemon observes by itself: the deaths of processes, and memory outside the broker.

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "common/os/unix_socket.h"
#include "daemon/device/worker.h"
#include "daemon/server/process_table.h"
#include "tests/support/eventually.h"
#include "tests/support/printers.h"
#include "tests/support/temp_dir.h"

namespace mb::server {
namespace {

using Method = ProcessTable::Method;

class Deaths : public testing::TestWithParam<Method> {
 protected:
  void TearDown() override {
    if (child_ <= 0) return;
    kill(child_, SIGKILL);
    waitpid(child_, nullptr, 0);
  }

  // Starts a process that connects twice and then runs `rest`.
  void Fork(void (*rest)()) {
    child_ = fork();
    ASSERT_GE(child_, 0);
    if (child_ > 0) return;
    const auto first = ConnectUnix(socket_, SOCK_STREAM);
    const auto second = ConnectUnix(socket_, SOCK_STREAM);
    rest();
    _exit(0);
  }

  core::ProcessId IdentifyNext() {
    const UniqueFd connection(accept(listener_.get(), nullptr, nullptr));
    return table_.Identify(connection.get()).value();
  }

  // Returns at a death, or after `span`.
  void RunLoop(Duration span) {
    const Instant end = SystemClock().Now() + span;
    loop_->Run([&] {
      if (!dead_.empty() || SystemClock().Now() >= end) loop_->Stop();
      return dead_.empty() ? end : Instant();
    });
  }

  test::TempDir folder_;
  std::string socket_ = folder_.Path("s");
  UniqueFd listener_ = ListenUnix(socket_, SOCK_STREAM).value();
  std::unique_ptr<EventLoop> loop_ = EventLoop::Create().value();
  std::vector<core::ProcessId> dead_;
  ProcessTable table_{*loop_, [this](core::ProcessId id) { dead_.push_back(id); }, GetParam()};
  pid_t child_ = 0;
};

TEST_P(Deaths, AnAdoptedProcessIsKnownByItsPidAndItsStartTime) {
  Fork([] { pause(); });
  core::Peer peer{.pid = static_cast<uint32_t>(child_), .uid = getuid()};
  {
    ProcessTable earlier(*loop_, nullptr);
    const UniqueFd connection(accept(listener_.get(), nullptr, nullptr));
    peer.started = earlier.StartOf(earlier.Identify(connection.get()).value());
  }
  ASSERT_NE(peer.started, 0U);
  core::Peer forerunner = peer;
  --forerunner.started;
  EXPECT_EQ(table_.PidOf(table_.Adopt(forerunner)), 0);

  const core::ProcessId id = table_.Adopt(peer);
  EXPECT_EQ(IdentifyNext(), id);
  kill(child_, SIGKILL);
  RunLoop(test::kPatience);
  EXPECT_EQ(dead_, std::vector{id});
  EXPECT_EQ(table_.PidOf(table_.Adopt(peer)), 0);
}

TEST_P(Deaths, WithoutAStartTimeAnotherUserWithThePidEndsTheAdoptedProcess) {
  Fork([] { pause(); });
  const core::ProcessId id =
      table_.Adopt({.pid = static_cast<uint32_t>(child_), .uid = getuid() + 1});
  EXPECT_EQ(table_.PidOf(id), child_);
  EXPECT_NE(IdentifyNext(), id);
  EXPECT_EQ(dead_, std::vector{id});
}

TEST_P(Deaths, AProcessKeepsOneIdAndIsReportedOnceWithoutBeingReaped) {
  Fork([] { pause(); });
  const core::ProcessId id = IdentifyNext();
  EXPECT_EQ(IdentifyNext(), id);
  EXPECT_EQ(table_.PidOf(id), child_);

  ASSERT_TRUE(table_.Signal(id, SIGKILL).ok());
  RunLoop(test::kPatience);
  EXPECT_EQ(dead_, std::vector{id});
  EXPECT_EQ(table_.PidOf(id), 0);
  EXPECT_TRUE(table_.Signal(id, SIGKILL).ok());
}

TEST_P(Deaths, AProcessLivesForAsLongAsAnyOfItsThreads) {
  Fork([] {
    std::thread(pause).detach();
    syscall(SYS_exit, 0);
  });
  const core::ProcessId id = IdentifyNext();
  const std::string stat = "/proc/" + std::to_string(child_) + "/stat";
  ASSERT_TRUE(
      test::Eventually([&] { return test::ReadFile(stat).find(") Z ") != std::string::npos; }));
  EXPECT_EQ(IdentifyNext(), id);
  RunLoop(std::chrono::milliseconds(120));
  EXPECT_TRUE(dead_.empty());

  kill(child_, SIGKILL);
  RunLoop(test::kPatience);
  EXPECT_EQ(dead_, std::vector{id});
}

INSTANTIATE_TEST_SUITE_P(By, Deaths, testing::Values(Method::kPidfd, Method::kPolling),
                         [](const auto& test) {
                           return test.param == Method::kPidfd ? "Pidfd" : "Polling";
                         });

// A device of 8 GiB, of which another process has 1 GiB and the daemon's context 500 MiB.
class ScriptedDevice final : public device::Device {
 public:
  ScriptedDevice() : Device({.total = GiB(8)}) {}

  absl::Status Start(Backing /*usual*/) override { return absl::OkStatus(); }
  absl::StatusOr<device::Memory> Allocate(Bytes size, Backing /*backing*/) override {
    own_ += size;
    return device::Memory{.handle = size.count()};
  }
  absl::Status Release(device::Memory memory) override {
    own_ -= Bytes(memory.handle);
    return absl::OkStatus();
  }
  absl::StatusOr<device::Reading> Read() override {
    before_reading();
    device::Reading reading{GiB(7) - own_, {{1, GiB(1)}, {own_pid, own_}}};
    after_reading();
    return reading;
  }

  std::function<void()> before_reading = [] {};
  std::function<void()> after_reading = [] {};
  uint32_t own_pid = getpid();

 private:
  Bytes own_ = MiB(500);
};

class Sampling : public testing::Test {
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
  device::Worker worker_{device_, /*stranded=*/nullptr};
};

TEST_F(Sampling, LeavesTheDaemonsSegmentsOutOfTheTotalAndOfItsOwnEntry) {
  Create(1, GiB(2));
  const core::DeviceSample sample = worker_.Sample().value();
  EXPECT_EQ(sample.used, GiB(1) + MiB(500));
  ASSERT_EQ(sample.processes.size(), 2U);
  EXPECT_EQ(sample.processes[0].bytes, GiB(1));
  EXPECT_EQ(sample.processes[1].bytes, MiB(500));
}

TEST_F(Sampling, ASegmentThatComesAndGoesDuringAReadingIsNotUnmanaged) {
  device_.before_reading = [this] { Create(1, GiB(2)); };
  device_.after_reading = [this] { Release(1); };
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(500));
}

TEST_F(Sampling, ARaceUnderReportsOnlyOnce) {
  Create(1, MiB(100));
  device_.before_reading = [this] { Release(1); };
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(400));
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(500));
}

TEST_F(Sampling, ALargeReleaseDuringAReadingHidesNothing) {
  Create(1, GiB(4));
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(500));
  device_.before_reading = [this] { Release(1); };
  EXPECT_EQ(worker_.Sample().value().used, GiB(1) + MiB(500));
}

TEST_F(Sampling, PidsOfAnotherNamespaceAreLeftOut) {
  ++device_.own_pid;
  const core::DeviceSample sample = worker_.Sample().value();
  EXPECT_EQ(sample.used, GiB(1) + MiB(500));
  EXPECT_TRUE(sample.processes.empty());
}

}  // namespace
}  // namespace mb::server
