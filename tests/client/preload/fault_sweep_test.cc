// Under `membroker run`, each call into the driver fails in turn: the program's own, and the
// agent's. No failure may let memory go uncharged.

#include "tests/support/fault_sweep.h"

#include "tests/client/preload/fixture.h"

namespace mb::test {
namespace {

class RunSweep : public PreloadTest {
 protected:
  FakeCuda& cuda() { return daemon_.fake_cuda(); }

  // Gives the program these commands with the fault planned, and returns its answers.
  FaultRound AskWithFault(Program& program, uint64_t nth, const Arguments& commands,
                          Arguments& answers) {
    const pid_t pid = program.Pid();
    cuda().Fail(pid, "cu*", CUDA_ERROR_UNKNOWN, nth);
    const uint64_t before = cuda().Calls(pid, "cu*");
    for (const std::string& command : commands) answers.push_back(program.Ask(command));
    const uint64_t calls = cuda().Calls(pid, "cu*") - before;
    cuda().ClearFaults();
    return {cuda().TakeFailed(pid), calls};
  }

  // What the job is charged for, less its slack.
  static Bytes Charged(Program& program) { return GiB(1) - MiB(std::stoi(program.Ask("sizes"))); }

  const std::string injected_ = std::to_string(CUDA_ERROR_UNKNOWN);
};

TEST_F(RunSweep, AProgramThatCannotStartSaysWhyAndGetsNoMemory) {
  SweepFaults(
      [&](uint64_t nth) {
        Program program = Start("--max 1G", {TestProgram("preload_program")});
        Arguments answers;
        FaultRound round = AskWithFault(program, nth, {"init_on_threads 1"}, answers);
        if (program.Ask("use 0") == kDone) {
          EXPECT_EQ(program.Ask("plain 2048"), kOutOfMemory);
          program.Do({"plain 256"});
          EXPECT_EQ(Charged(program), MiB(256));
        } else {
          EXPECT_NE(answers[0], kDone);
          EXPECT_EQ(program.Said("failed to list its GPUs"), 1) << program.child.err();
          EXPECT_NE(program.Ask("create 256"), kDone);
        }
        EXPECT_EQ(program.Finish(), 0);
        EXPECT_EQ(cuda().Allocations(), 0);
        return round;
      },
      {"cuInit", "cuDeviceGetCount", "cuDeviceGetUuid"});
}

class KindSweep : public RunSweep, public testing::WithParamInterface<const char*> {};

INSTANTIATE_TEST_SUITE_P(Each, KindSweep,
                         testing::Values("plain", "pitched", "create", "async", "graph"),
                         [](const auto& kind) { return kind.param; });

TEST_P(KindSweep, WhatTheDriverHasGivenIsChargedAndTheCapHolds) {
  const std::string kind = GetParam();
  SweepFaults(
      [&](uint64_t nth) {
        Program program = Job("--max 1G");
        Arguments answers;
        FaultRound round = AskWithFault(
            program, nth, {kind + " 128", "free", kind + " 1026", kind + " 256"}, answers);
        const Arguments usual = {kDone, kDone, kOutOfMemory, kDone};
        for (size_t i = 0; i < usual.size(); ++i) {
          const bool nothing_to_free = i == 1 && answers[0] != kDone;
          if (answers[i] == usual[i] || nothing_to_free) continue;
          EXPECT_EQ(answers[i], round.failed.empty() ? usual[i] : injected_) << "command " << i;
        }
        if (answers[3] == kDone) {
          EXPECT_GE(Charged(program), MiB(256));
        }
        program.Do({kind + " 64"});
        EXPECT_EQ(Charged(program), cuda().Used(0));
        EXPECT_EQ(program.Finish(), 0);
        EXPECT_EQ(cuda().Allocations(), 0);
        return round;
      },
      {});
  EXPECT_TRUE(Settles(Bytes()));
}

// The driver refuses what no sample can explain, as when its memory is fragmented.
TEST_F(RunSweep, ADriverThatIsOutOfMemoryStartsReclaimAtOnce) {
  Program framework =
      Start("", {TestProgram("host"), "python3", TestProgram("preload_framework.py"), "torch"});
  framework.Do({"cache 768"});
  Program program = Job("");
  cuda().Fail(program.Pid(), "cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY, 1, FakeCuda::kForever);
  program.Tell("plain 256");
  EXPECT_TRUE(Eventually([&] { return framework.Ask("cached") == "0"; }));
  cuda().ClearFaults();
  EXPECT_EQ(program.Answer(), kDone);
  EXPECT_TRUE(Settles(MiB(256)));
}

TEST_F(RunSweep, WithoutAWaitADriverThatStaysFullMeansOneRecordedRefusal) {
  Program program = Job("--wait 0s");
  cuda().Fail(program.Pid(), "cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY, 1, FakeCuda::kForever);
  EXPECT_EQ(program.Ask("plain 256"), kOutOfMemory);
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.Said("out of memory although the daemon saw room"), 1) << program.child.err();
  const std::vector<EventRecord> failures = daemon_.Failures();
  ASSERT_EQ(failures.size(), 1);
  EXPECT_EQ(failures[0].reason, "driver");
}

}  // namespace
}  // namespace mb::test
