// Spilling, with the real daemon and agent.

#include <cuda.h>
#include <sched.h>

#include "common/os/processes.h"
#include "tests/client/preload/spill_fixture.h"

namespace mb::test {
namespace {

class EachKind : public SpillTest, public testing::WithParamInterface<std::string> {
 protected:
  EachKind() : SpillTest("", {"--time-scale", "0.25"}) {}
};
INSTANTIATE_TEST_SUITE_P(Spill, EachKind, testing::Values("plain", "create"),
                         [](const auto& kind) { return kind.param; });

TEST_P(EachKind, TwoJobsThatDoNotFitTogetherTakeTurnsAndKeepTheirData) {
  const std::string block = GetParam() + " 16";
  Program first = With({block, block, block, "write 1"});
  Program second = With({block, block, block, "write 10"});
  EXPECT_GE(Spilled(), MiB(32));
  for (int round = 0; round < 3; ++round) {
    first.Do({"check", absl::StrCat("write ", 20 + round)});
    second.Do({"check"});
  }
  EXPECT_EQ(first.Finish(), 0);
  EXPECT_EQ(first.Said("; spilled to the host"), 1) << first.child.err();
  second.Do({"check"});
  EXPECT_TRUE(AddsUp(MiB(48), Bytes()));
  EXPECT_GE(Records("restore"), 6);
  EXPECT_EQ(daemon_.Failures().size(), 0);
}

TEST_P(EachKind, MemoryThatIsFreedWhileAwayStaysAwayAndLeavesTheHost) {
  Program program = With({GetParam() + " 8", GetParam() + " 16", "write 1"});
  Spill(program.Pid());
  program.Do({"synchronize", "free"});
  EXPECT_TRUE(AddsUp(Bytes(), MiB(8)));
  EXPECT_TRUE(Eventually([&] { return OnHost() == MiB(8); }));
  program.Do({"check"});
  EXPECT_TRUE(AddsUp(MiB(8), Bytes()));
}

TEST_F(SpillTest, TheLastLineCountsEachSpillOnce) {
  // On one core, the agent's reporting thread runs as soon as it is woken.
  cpu_set_t all{};
  ASSERT_EQ(sched_getaffinity(0, sizeof all, &all), 0);
  cpu_set_t core{};
  CPU_SET(sched_getcpu(), &core);
  ASSERT_EQ(sched_setaffinity(0, sizeof core, &core), 0);
  Program program = With({"plain 8", "plain 8", "write 1"});
  ASSERT_EQ(sched_setaffinity(0, sizeof all, &all), 0);
  for (int round = 0; round < 20; ++round) {
    Spill(program.Pid());
    program.Do({"check"});
  }
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.Said("; spilled to the host 20 times"), 1) << program.child.err();
}

TEST_F(SpillTest, AHandleOutlastsItsPhysicalMemoryWhoseValueIsReused) {
  Program program = With({"create 4", "create 8", "write 1"});
  Spill(program.Pid());
  program.Do({"create 2", "write 5", "free", "remap", "check"});
  Spill(program.Pid());
  program.Do({"remap", "check", "free", "check", "free"});
  EXPECT_TRUE(AddsUp(Bytes(), Bytes()));
}

TEST_F(SpillTest, OnlyWhatHasChangedIsCopiedAgainAndZerosNever) {
  Program program = With({"plain 8", "plain 8", "write 1", "plain 8"});
  const pid_t pid = program.Pid();
  // The fingerprints take one copy.
  const auto copies_of_a_spill = [&] {
    const uint64_t before = cuda().Calls(pid, "cuMemcpyDtoHAsync");
    Spill(pid);
    return cuda().Calls(pid, "cuMemcpyDtoHAsync") - before - 1;
  };
  EXPECT_EQ(copies_of_a_spill(), 2);
  EXPECT_EQ(OnHost(), MiB(16));
  program.Do({"check"});
  EXPECT_EQ(copies_of_a_spill(), 0);
  program.Do({"write 7"});
  EXPECT_EQ(copies_of_a_spill(), 3);
  program.Do({"check"});
}

TEST_F(SpillTest, ASpillWaitsForQueuedWork) {
  Program program = With({"plain 8", "write 1", "sleep_on_device 300", "queue_zeros"});
  Spill(program.Pid());
  EXPECT_TRUE(AddsUp(Bytes(), MiB(8)));
  program.Do({"synchronize", "check"});
}

TEST_F(SpillTest, AStoppedProcessIsNotCountedOnUntilItIsContinued) {
  if (!InFirstPidNamespace()) GTEST_SKIP() << "this needs the driver's list of processes";
  Program notebook = With({"plain 48", "write 1"}, "--name notebook");
  const pid_t pid = notebook.Pid();
  Program other = Job("");
  ASSERT_TRUE(Eventually([&] { return other.Ask("sizes") == "64 64 64"; }));
  kill(pid, SIGSTOP);
  EXPECT_TRUE(Eventually([&] { return other.Ask("sizes") == "16 64 64"; }));
  other.Tell("plain 48");
  EXPECT_TRUE(Eventually([&] { return other.Said("that job seems stopped") == 1; }));
  EXPECT_NE(daemon_.CliOutput({"status"}).find("the process is stopped"), std::string::npos);
  kill(pid, SIGCONT);
  EXPECT_EQ(other.Answer(), kDone);
}

TEST_F(SpillTest, ACaptureThatDoesNotWaitForMemoryIsLeftToEnd) {
  Program capturing = With({"plain 48", "write 1", "begin_capture"});
  Program other = With({}, "--wait 300ms");
  EXPECT_EQ(other.Ask("plain 48"), kOutOfMemory);
  capturing.Do({"end_capture"});
  With({"plain 48"});
  capturing.Do({"check"});
}

TEST_F(SpillTest, PinnedHostMemoryAndQuestionsAboutKernelsBringNothingBack) {
  Program program = With({"plain 8", "write 1"});
  Spill(program.Pid());
  program.Do({"pin 1", "inspect", "inspect_looked_up"});
  EXPECT_TRUE(AddsUp(Bytes(), MiB(8)));
  EXPECT_EQ(Records("restore"), 0);
}

TEST_F(SpillTest, ACaptureForbidsAllocatingAndFreeingJustAsWithoutSpilling) {
  for (const char* flags : {"--no-spill", ""}) {
    for (const char* forbidden : {"plain 4", "free"}) {
      Program program = With({"plain 8", "begin_capture"}, flags);
      EXPECT_EQ(program.Ask(forbidden), std::to_string(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
      EXPECT_EQ(program.Ask("end_capture"), std::to_string(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
      EXPECT_TRUE(AddsUp(MiB(8), Bytes()));
      EXPECT_EQ(program.Finish(), 0);
    }
  }
}

TEST_F(SpillTest, WhatARelaxedCaptureOrThreadAllocatesCanMove) {
  Program program = With({"begin_relaxed_capture", "plain 8", "plain 2", "free", "end_capture",
                          "relax_thread", "begin_capture", "plain 4", "end_capture"});
  Spill(program.Pid());
  EXPECT_TRUE(AddsUp(Bytes(), MiB(12)));
}

TEST_F(SpillTest, ACopyCannotRunOnIntoTheNextAllocation) {
  Program program = With({"plain 8", "plain 8", "plain 8", "plain 8", "plain 8", "plain 8"});
  EXPECT_EQ(program.Ask("overrun"), std::to_string(CUDA_ERROR_INVALID_VALUE));
}

TEST_F(SpillTest, ALibraryThatGetsAroundTheGateKeepsItsProcessOnTheDevice) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer refuses to load a library in these ways";
#endif
  for (const auto& [how, reason] :
       {std::pair("linking deep", "libspill_linking_library.so with RTLD_DEEPBIND"),
        {"looking deep", "libspill_looking_library.so with RTLD_DEEPBIND"},
        {"linking dlmopen", "with dlmopen"}}) {
    Program program = With({"plain 8", "write 1"});
    Spill(program.Pid());
    program.Do({"check", absl::StrCat("load 0 ", how)});
    daemon_.Cli({"suspend", program.Ask("pid")});
    EXPECT_EQ(Spilled(), Bytes()) << how;
    const std::string status = daemon_.CliOutput({"status", "--json"});
    EXPECT_TRUE(absl::StrContains(status, reason)) << status;
    EXPECT_EQ(program.Finish(), 0);
  }
}

TEST_F(SpillTest, TheSameLibrariesLoadedInTheUsualWayDoNot) {
  Program program = With({"plain 8", "load 0 linking plainly", "load 0 looking plainly"});
  Spill(program.Pid());
  EXPECT_TRUE(AddsUp(Bytes(), MiB(8)));
}

TEST_F(SpillTest, AnAwayProcessMayForkResetAndExit) {
  Program program = With({"plain 8", "write 1"});
  Spill(program.Pid());
  program.Do({"fork", "check"});
  Spill(program.Pid());
  program.Do({"reset"});
  EXPECT_TRUE(AddsUp(Bytes(), Bytes()));
  program.Do({"plain 4", "write 2"});
  Spill(program.Pid());
  program.Do({"check"});
  Spill(program.Pid());
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_TRUE(AddsUp(Bytes(), Bytes()));
  EXPECT_EQ(OnHost(), Bytes());
}

TEST_F(SpillTest, MemoryThatAnotherProcessCanOpenStaysAndIsShared) {
  Program maker = With({"plain 8", "plain 6", "write 1"});
  Program reader = With({"open " + maker.Ask("export"), "check"});
  Spill(maker.Pid());
  EXPECT_TRUE(AddsUp(MiB(6), MiB(8)));
  reader.Do({"check", "write 9"});
  maker.Do({"write 8"});
  reader.Do({"check", "close"});
  maker.Do({"free", "check"});
  EXPECT_TRUE(AddsUp(MiB(8), Bytes()));
}

TEST_F(SpillTest, WithNoSpillOrAnOldDriverTheMemoryStaysAndStatusSaysWhy) {
  Program asked = With({"plain 24"}, "--no-spill");
  Program old = With({"plain 24"}, "", {{"MEMBROKER_FAKE_CUDA_VERSION", "12040"}});
  EXPECT_EQ(With({}, "--wait 300ms").Ask("plain 24"), kOutOfMemory);
  EXPECT_EQ(Spilled(), Bytes());
  const std::string status = daemon_.CliOutput({"status", "--json"});
  EXPECT_TRUE(absl::StrContains(status, "no-spill")) << status;
  EXPECT_TRUE(absl::StrContains(status, "older than CUDA 12.5")) << status;
}

class TightHost : public SpillTest {
 protected:
  TightHost() : SpillTest("[spill]\nhost_budget = '44MiB'\n") {}
};

TEST_F(TightHost, CopiesThatAreSlowToGoAreNotTakenForSpilledMemory) {
  Program idle = With({"plain 24", "write 1"});
  Program keeper = With({"plain 12", "plain 12", "plain 12", "write 2"});
  const pid_t keeper_pid = keeper.Pid();
  Spill(keeper_pid);
  keeper.Do({"check"});
  ASSERT_TRUE(
      Eventually([&] { return Figure("/host_kept_bytes") == std::to_string(MiB(36).count()); }));
  // The first copy takes long enough for a report to follow, and the second does not go.
  cuda().Stall(keeper_pid, "cuMemHostUnregister", 0, 50);
  cuda().Stall(keeper_pid, "cuMemHostUnregister", 51);
  Program requester = With({});
  requester.Tell("plain 28");

  ASSERT_TRUE(Eventually([&] { return OnHost() == MiB(24); })) << daemon_.CliOutput({"status"});
  EXPECT_EQ(Figure("/host_kept_bytes"), std::to_string(MiB(24).count()));
  cuda().ClearFaults();
  EXPECT_EQ(requester.Answer(), kDone);
  EXPECT_EQ(requester.Finish(), 0);
  idle.Do({"check"});
  keeper.Do({"check"});
}

class SmallHost : public SpillTest {
 protected:
  SmallHost() : SpillTest("[spill]\nhost_budget = '16MiB'\n") {}
};

TEST_F(SmallHost, TheRequesterIsRefusedAndNothingIsLost) {
  Program idle = With({"plain 12", "plain 12", "plain 12", "plain 12", "write 1"});
  Program requester = With({}, "--wait 500ms");
  EXPECT_EQ(requester.Ask("plain 60"), kOutOfMemory);
  EXPECT_LE(OnHost(), MiB(16));
  requester.Do({"plain 24", "free"});
  idle.Do({"check"});
}

}  // namespace
}  // namespace mb::test
