// How the daemon identifies processes and learns of their deaths, with pidfds and by polling.

#include "daemon/server/peers/process_table.h"

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "common/os/unix_socket.h"
#include "tests/support/eventually.h"
#include "tests/support/printers.h"
#include "tests/support/temp_dir.h"

namespace mb::server {
namespace {

using Method = ProcessTable::Method;

class ProcessTableTest : public testing::TestWithParam<Method> {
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
    const UniqueFd connection(accept(listening_socket_.get(), nullptr, nullptr));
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
  UniqueFd listening_socket_ = ListenUnix(socket_, SOCK_STREAM).value();
  std::unique_ptr<EventLoop> loop_ = EventLoop::Create().value();
  std::vector<core::ProcessId> dead_;
  ProcessTable table_{*loop_, [this](core::ProcessId id) { dead_.push_back(id); }, GetParam()};
  pid_t child_ = 0;
};

TEST_P(ProcessTableTest, AnAdoptedProcessIsKnownByItsPidAndItsStartTime) {
  Fork([] { pause(); });
  core::Peer peer{.pid = static_cast<uint32_t>(child_), .uid = getuid()};
  {
    ProcessTable earlier(*loop_, nullptr);
    const UniqueFd connection(accept(listening_socket_.get(), nullptr, nullptr));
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

TEST_P(ProcessTableTest, WithoutAStartTimeAnotherUserWithThePidEndsTheAdoptedProcess) {
  Fork([] { pause(); });
  const core::ProcessId id =
      table_.Adopt({.pid = static_cast<uint32_t>(child_), .uid = getuid() + 1});
  EXPECT_EQ(table_.PidOf(id), child_);
  EXPECT_NE(IdentifyNext(), id);
  EXPECT_EQ(dead_, std::vector{id});
}

TEST_P(ProcessTableTest, AProcessKeepsOneIdAndIsReportedOnceWithoutBeingReaped) {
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

TEST_P(ProcessTableTest, AProcessLivesForAsLongAsAnyOfItsThreads) {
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

INSTANTIATE_TEST_SUITE_P(By, ProcessTableTest, testing::Values(Method::kPidfd, Method::kPolling),
                         [](const auto& test) {
                           return test.param == Method::kPidfd ? "Pidfd" : "Polling";
                         });

}  // namespace
}  // namespace mb::server
