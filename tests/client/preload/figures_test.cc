// The sizes that NVML and CUDA give a program, with and without a cap and a daemon.

#include "common/os/processes.h"
#include "tests/client/preload/fixture.h"

namespace mb::test {
namespace {

using FiguresTest = PreloadTest;

TEST_F(FiguresTest, NvmlShowsTheJobsShareAlsoToAProcessThatNeverStartsCuda) {
  Program neighbour = Job("");
  neighbour.Do({"plain 4096"});
  for (const char* route : {"link", "dlsym"}) {
    Program program = Job("--max 1G", route);
    program.Do({"plain 256"});
    ASSERT_TRUE(Settles(MiB(4096 + 256)));
    EXPECT_EQ(program.Ask("nvml_sizes"), "768 256 1024 768 256 1024");
    program.Do({"hand_over"});
    const pid_t child = program.Pid();
    EXPECT_EQ(program.Ask("nvml_sizes"), "768 256 1024 768 256 1024");
    EXPECT_EQ(daemon_.fake_cuda().Calls(child, "cuInit"), 0);
    EXPECT_EQ(program.Finish(), 0);
  }
}

TEST_F(FiguresTest, NvmlShowsAPeakAsTheSizeThoughItIsNoCap) {
  Program program = Job("--peak 1G");
  EXPECT_EQ(program.Ask("nvml_sizes"), "1024 0 1024 1024 0 1024");
  program.Do({"plain 1024", "plain 2"});
  EXPECT_EQ(program.Ask("nvml_sizes"), "0 1024 1024 0 1024 1024");
}

TEST_F(FiguresTest, WithoutACapNvmlShowsTheDevice) {
  Program neighbour = Job("");
  neighbour.Do({"plain 4096"});
  EXPECT_EQ(Job("").Ask("nvml_sizes"), "4096 4096 8192 4096 4096 8192");
}

TEST_F(FiguresTest, UnderALoweredCapNvmlShowsNothingFree) {
  Program program = Job("--domain tight");
  program.Do({"plain 768"});
  daemon_.CliOutput({"domain", "set", "tight", "--max", "512M"});
  EXPECT_EQ(program.Ask("nvml_sizes"), "0 512 512 0 512 512");
}

TEST_F(FiguresTest, AProcessThatHasAskedNvmlCanStillForkAndUseCuda) {
  Program program = Start("--max 1G", {TestProgram("preload_program")});
  EXPECT_EQ(program.Ask("nvml_sizes"), "1024 0 1024 1024 0 1024");
  program.Do({"fork", "use 0", "plain 256"});
  EXPECT_EQ(program.Ask("plain 1024"), kOutOfMemory);
}

TEST_F(FiguresTest, QueriesGoOnWhileTheDaemonIsStoppedAndFollowItAfterwards) {
  Program program = Job("--domain tight");
  program.Do({"plain 256", "plain 256"});
  ASSERT_TRUE(Settles(MiB(512)));
  EXPECT_EQ(program.Ask("nvml_sizes"), "512 512 1024 512 512 1024");
  daemon_.Signal(SIGSTOP);
  program.Do({"free"});
  // So many that the test would time out if each waited for the daemon.
  for (int query = 0; query < 1000; ++query) {
    ASSERT_EQ(program.Ask("sizes"), "768 1024 1024");
    ASSERT_EQ(program.Ask("nvml_sizes"), "512 512 1024 512 512 1024");
  }
  daemon_.Signal(SIGCONT);
  daemon_.CliOutput({"domain", "set", "tight", "--max", "2G"});
  EXPECT_TRUE(Eventually([&] { return program.Ask("sizes") == "1792 2048 2048"; }));
}

TEST_F(FiguresTest, ManagedMemoryExceedsTheDeviceUnlessThereIsACap) {
  Program program = Job("");
  program.Do({"managed 6144", "managed 6144", "managed 12288", "free_all"});
  EXPECT_EQ(Job("--max 1G").Ask("managed 2048"), kOutOfMemory);
}

TEST_F(FiguresTest, MemoryInALocalityDomainCountsAgainstItsDevice) {
  Program program = Job("--max 1G");
  EXPECT_EQ(program.Ask("create_in_domain_of_1 2048"), kOutOfMemory);
  program.Do({"create_in_domain_of_1 256"});
  EXPECT_TRUE(Settles(MiB(256), 1));
}

TEST_F(FiguresTest, APodsProgramsGetItsGpuWhereTheContainerShowsOthers) {
  const auto visible = [&](const Environment& environment) {
    return Start("", {"bash", "-c", "printenv CUDA_VISIBLE_DEVICES; true"}, environment).Answer();
  };
  EXPECT_EQ(visible({{"MEMBROKER_GPU", FakeCuda::Uuid(1)}}), FakeCuda::Uuid(1));
  EXPECT_EQ(visible({{"MEMBROKER_GPU", FakeCuda::Uuid(1)}, {"CUDA_VISIBLE_DEVICES", "0"}}), "0");
}

TEST_F(FiguresTest, ARefusalAtTheJobsOwnCapAdvisesALargerOneForRun) {
  Program program = Job("--max 1G");
  EXPECT_EQ(program.Ask("plain 2048"), kOutOfMemory);
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.Said("`membroker run --max 2GiB`"), 1) << program.child.err();
  EXPECT_EQ(program.Said("domain set"), 0);
}

TEST_F(FiguresTest, MemoryOutsideTheBrokerIsNotCalledFree) {
  Program outsider{Child({TestProgram("preload_program")}, {.environment = daemon_.environment()})};
  outsider.Do({"use 0", "plain 5120"});
  ASSERT_TRUE(Eventually([&] { return daemon_.Device(0).unmanaged >= GiB(5); }));
  Program program = Job("");
  const int free = std::stoi(program.Ask("sizes"));
  EXPECT_GT(free, 2048);
  EXPECT_LE(free, 3072);
}

TEST_F(FiguresTest, ALoneJobsRefusalNamesTheMemoryOutsideTheBroker) {
  if (!InFirstPidNamespace()) GTEST_SKIP() << "this needs the driver's list of processes";
  Program outsider{Child({TestProgram("preload_program")}, {.environment = daemon_.environment()})};
  outsider.Do({"use 0", "plain 5120"});
  ASSERT_TRUE(Eventually([&] { return daemon_.Device(0).unmanaged >= GiB(5); }));
  Program program = Job("");
  program.Do({"plain 2048"});
  EXPECT_EQ(program.Ask("plain 2048"), kOutOfMemory);
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.Said("refused 2 GiB"), 1) << program.child.err();
  EXPECT_EQ(program.Said("because 5 GiB is used outside the broker"),
            1 + program.Said("waiting for"))
      << program.child.err();
  EXPECT_EQ(program.Said("deadlock") + program.Said("declare a peak"), 0);
}

}  // namespace
}  // namespace mb::test
