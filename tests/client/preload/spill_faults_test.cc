// Whatever fails or dies during a move, the data is intact and the ledger adds up.

#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <tuple>

#include "tests/client/preload/spill_fixture.h"
#include "tests/support/fault_sweep.h"

namespace mb::test {
namespace {

class SpillSweep : public SpillTest {
 protected:
  FaultRound WithFault(pid_t pid, uint64_t nth, const std::function<void()>& move) {
    cuda().Fail(pid, "cu*", CUDA_ERROR_UNKNOWN, nth);
    const uint64_t before = cuda().Calls(pid, "cu*");
    move();
    const uint64_t calls = cuda().Calls(pid, "cu*") - before;
    cuda().ClearFaults();
    return {cuda().TakeFailed(pid), calls};
  }
};

TEST_F(SpillSweep, AnyDriverCallOfASpillMayFail) {
  SweepFaults(
      [&](uint64_t nth) {
        Program program = With({"plain 2", "create 2", "write 1"});
        const std::string pid = program.Ask("pid");
        FaultRound round = WithFault(std::stoi(pid), nth, [&] { daemon_.Cli({"suspend", pid}); });
        daemon_.CliOutput({"resume", pid});
        EXPECT_EQ(program.Ask("check"), kDone);
        EXPECT_EQ(program.Finish(), 0);
        EXPECT_TRUE(AddsUp(Bytes(), Bytes()));
        return round;
      },
      {"cuLaunchKernel", "cuMemHostRegister", "cuMemcpyDtoHAsync", "cuMemUnmap", "cuMemRelease"});
}

TEST_F(SpillSweep, AnyDriverCallOfARestoreMayFail) {
  SweepFaults(
      [&](uint64_t nth) {
        Program program = With({"plain 2", "create 2", "write 1", "plain 2"});
        const pid_t pid = program.Pid();
        Spill(pid);
        FaultRound round = WithFault(pid, nth, [&] {
          const std::string answer = program.Ask("check");
          EXPECT_TRUE(answer == kDone || answer == std::to_string(CUDA_ERROR_UNKNOWN)) << answer;
        });
        EXPECT_EQ(program.Ask("check"), kDone);
        EXPECT_EQ(program.Finish(), 0);
        EXPECT_TRUE(AddsUp(Bytes(), Bytes()));
        return round;
      },
      {"cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemcpyHtoDAsync", "cuMemsetD32Async"});
}

// The limit leaves room for none of the three copies, then for one, and then for two.
TEST_F(SpillTest, AnyHostAllocationOfASpillMayFail) {
  for (const int copies : {0, 1, 2}) {
    Program program = With({"plain 2"});
    const pid_t pid = program.Pid();
    Spill(pid);  // Starts the threads of a spill.
    program.Do({"free", "plain 16", "plain 16", "plain 16", "write 1"});
    uint64_t pages = 0;
    std::ifstream(absl::StrCat("/proc/", pid, "/statm")) >> pages;
    rlimit limit{pages * getpagesize() + (MiB(16) * copies + MiB(12)).count(), RLIM_INFINITY};
    ASSERT_EQ(prlimit(pid, RLIMIT_AS, &limit, &limit), 0);
    const RunResult suspend = daemon_.Cli({"suspend", std::to_string(pid)});
    EXPECT_EQ(suspend.exit_code, 1) << suspend;
    EXPECT_TRUE(absl::StrContains(suspend.err, "has too little memory")) << suspend;
    ASSERT_EQ(prlimit(pid, RLIMIT_AS, &limit, nullptr), 0) << program.child.err();
    program.Do({"check"});
    EXPECT_TRUE(AddsUp(MiB(48), Bytes()));
    EXPECT_EQ(program.Finish(), 0);
  }
}

TEST_F(SpillTest, AJobAtItsCgroupsLimitStaysAndTheRequesterIsRefused) {
  if (RunProgram({"unshare", "-m", "mount", "-t", "tmpfs", "none", "/sys/fs/cgroup"}).exit_code !=
      0) {
    GTEST_SKIP() << "this needs a mount namespace";
  }
  const char* in_full_cgroup =
      "mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory && "
      "echo 1073741824 | tee memory.max memory.current memory/memory.limit_in_bytes "
      ">memory/memory.usage_in_bytes && exec \"$0\"";
  Program idle =
      Start("", {"unshare", "-m", "sh", "-c", in_full_cgroup, TestProgram("spill_program")});
  idle.Do({"use", "plain 48", "write 1"});
  EXPECT_EQ(With({}, "--wait 500ms").Ask("plain 48"), kOutOfMemory);
  EXPECT_EQ(OnHost(), Bytes());
  idle.Do({"check"});
  EXPECT_TRUE(AddsUp(MiB(48), Bytes()));
}

// One job is spilled for another, or comes back, and is held in a driver call meanwhile.
struct Step {
  const char* call;
  bool of_restore;
};

void PrintTo(const Step& step, std::ostream* out) { *out << step.call; }

class MidMove : public SpillTest, public testing::WithParamInterface<Step> {
 protected:
  void SetUp() override {
    if (GetParam().of_restore) requester_.Do({"plain 48", "write 7"});
    const uint64_t before = cuda().Calls(mover_pid_, GetParam().call);
    cuda().Stall(mover_pid_, GetParam().call);
    waiting().Tell(GetParam().of_restore ? "check" : "plain 48");
    ASSERT_TRUE(Eventually([&] { return cuda().Calls(mover_pid_, GetParam().call) > before; }));
  }
  Program& waiting() { return GetParam().of_restore ? mover_ : requester_; }
  void ExpectBothGoOn() {
    EXPECT_EQ(waiting().Answer(), kDone);
    mover_.Do({"check"});
    requester_.Do({"check"});
    EXPECT_EQ(requester_.Finish(), 0);
    mover_.Do({"check"});
    EXPECT_TRUE(AddsUp(MiB(48), Bytes()));
  }

  Program mover_ = With({"plain 24", "plain 24", "write 1"});
  Program requester_ = With({});
  const pid_t mover_pid_ = mover_.Pid();
  const pid_t requester_pid_ = requester_.Pid();
};

INSTANTIATE_TEST_SUITE_P(Spill, MidMove,
                         testing::Values(Step{"cuLaunchKernel", false},
                                         Step{"cuMemHostRegister", false},
                                         Step{"cuMemUnmap", false}, Step{"cuMemRelease", false},
                                         Step{"cuMemCreate", true}, Step{"cuMemMap", true},
                                         Step{"cuMemcpyHtoDAsync", true}));

TEST_P(MidMove, TheDaemonIsKilled) {
  daemon_.Stop(SIGKILL);
  cuda().ClearFaults();
  daemon_.Restart();
  ExpectBothGoOn();
}

TEST_P(MidMove, TheDaemonIsKilledAndBackBeforeTheMoveGoesOn) {
  daemon_.Restart();
  cuda().ClearFaults();
  ExpectBothGoOn();
}

TEST_P(MidMove, EachIsStoppedForAWhile) {
  const auto pids = {daemon_.pid(), mover_pid_, requester_pid_};
  for (const pid_t pid : pids) kill(pid, SIGSTOP);
  cuda().ClearFaults();
  for (const pid_t pid : std::vector(std::rbegin(pids), std::rend(pids))) {
    kill(pid, SIGCONT);
    usleep(100'000);
  }
  ExpectBothGoOn();
}

TEST_P(MidMove, TheMoverIsKilled) {
  kill(mover_pid_, SIGKILL);
  if (!GetParam().of_restore) {
    EXPECT_EQ(requester_.Answer(), kDone);
  }
  requester_.Do({"check"});
  EXPECT_TRUE(AddsUp(MiB(48), Bytes()));
}

TEST_P(MidMove, TheOtherIsKilled) {
  kill(requester_pid_, SIGKILL);
  cuda().ClearFaults();
  if (GetParam().of_restore) {
    EXPECT_EQ(mover_.Answer(), kDone);
  }
  mover_.Do({"check"});
  EXPECT_TRUE(AddsUp(MiB(48), Bytes()));
}

// The command may wait for the move.
class MidSpill : public SpillTest,
                 public testing::WithParamInterface<std::tuple<const char*, int>> {};
INSTANTIATE_TEST_SUITE_P(Spill, MidSpill,
                         testing::Values(std::tuple("fork", 16), std::tuple("free", 8),
                                         std::tuple("reset", 0), std::tuple("begin_capture", 16),
                                         std::tuple("write 5", 16)));

TEST_P(MidSpill, TheProgramGoesOn) {
  const auto [command, left] = GetParam();
  Program program = With({"plain 8", "plain 8", "write 1"});
  const pid_t pid = program.Pid();
  cuda().Stall(pid, "cuMemHostRegister");
  Child suspend = daemon_.SpawnCli({"suspend", std::to_string(pid)});
  ASSERT_TRUE(Eventually([&] { return cuda().Calls(pid, "cuMemHostRegister") > 0; }));
  program.Tell(command);
  usleep(50'000);
  cuda().ClearFaults();
  EXPECT_EQ(suspend.Wait(), 0) << suspend.err();
  daemon_.CliOutput({"resume", std::to_string(pid)});
  EXPECT_EQ(program.Answer(), kDone);
  if (std::string_view(command) == "begin_capture") program.Do({"end_capture"});
  program.Do({"check"});
  EXPECT_TRUE(AddsUp(MiB(left), Bytes()));
}

TEST_F(SpillTest, TheProgramExitsDuringASpill) {
  Program program = With({"plain 8", "plain 8", "write 1"});
  const pid_t pid = program.Pid();
  cuda().Stall(pid, "cuMemHostRegister");
  const Child suspend = daemon_.SpawnCli({"suspend", std::to_string(pid)});
  ASSERT_TRUE(Eventually([&] { return cuda().Calls(pid, "cuMemHostRegister") > 0; }));
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_TRUE(AddsUp(Bytes(), Bytes()));
}

}  // namespace
}  // namespace mb::test
