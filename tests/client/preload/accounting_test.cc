// What the shim catches and charges, and what a program sees of it.

#include <filesystem>

#include "tests/client/preload/fixture.h"

namespace mb::test {
namespace {

class RouteTest : public PreloadTest, public testing::WithParamInterface<const char*> {};

INSTANTIATE_TEST_SUITE_P(Each, RouteTest, testing::Values("link", "dlsym", "lookup", "lookup_v2"),
                         [](const auto& route) { return route.param; });

TEST_P(RouteTest, EveryAllocatingCallStopsAtTheCapAndWorksAfterwards) {
  Program program = Job("--max 1G", GetParam());
  for (const std::string kind : {"plain", "pitched", "managed", "array", "array3d", "mipmap",
                                 "create", "async", "async_ptsz", "pool", "pool_ptsz", "graph",
                                 "graph_ptsz", "graph_upload", "graph_upload_ptsz"}) {
    SCOPED_TRACE(kind);
    EXPECT_EQ(program.Ask(kind + " 2048"), kOutOfMemory);
    ASSERT_EQ(program.Ask(kind + " 256"), kDone);
    EXPECT_EQ(program.Ask("sizes"), "768 1024 1024");
    EXPECT_EQ(program.Ask("free"), kDone);
    if (kind.starts_with("pool")) program.Do({"trim"});
    EXPECT_EQ(program.Ask("sizes"), "1024 1024 1024");
  }
  EXPECT_EQ(program.Finish(), 0);
}

TEST_P(RouteTest, ADriverThatInitialisesItselfOnEightThreadsMakesOneClient) {
  Program program = Start("--max 1G", {TestProgram("preload_program"), GetParam()},
                          {{"MEMBROKER_FAKE_CUDA_NESTED_INIT", "1"}});
  program.Do({"init_on_threads 8"});
  const pid_t pid = program.Pid();
  EXPECT_GE(daemon_.fake_cuda().Calls(pid, "cuInit"), 16);
  program.Do({"use 0", "plain 256"});
  EXPECT_EQ(program.Ask("plain 2048"), kOutOfMemory);
  const std::vector<ClientFigures> clients = daemon_.Device().clients;
  EXPECT_EQ(std::count_if(clients.begin(), clients.end(),
                          [&](const ClientFigures& client) { return client.pid == pid; }),
            1);
}

TEST_P(RouteTest, TheEndOfAContextEndsItsChargesButNotThoseOfHandles) {
  Program program = Job("", GetParam());
  program.Do({"create 64"});
  for (const char* ending : {"reset", "release"}) {
    program.Do({"plain 256", "array 128"});
    EXPECT_TRUE(Settles(MiB(448)));
    program.Do({ending});
    EXPECT_TRUE(Settles(MiB(64))) << ending;
  }
}

TEST_F(PreloadTest, AProcessLoadsNothingButTheShimUntilItInitialisesCuda) {
  Program shell = Start("", {"sh", "-c", "true | cat; cat /proc/$$/maps; ls -l /proc/$$/fd"});
  EXPECT_EQ(shell.Finish(), 0);
  EXPECT_EQ(shell.child.err(), "");
  EXPECT_TRUE(absl::StrContains(shell.child.out(), "libmembroker_preload.so"));
  for (const char* absent : {"libmembroker_agent", "libmembroker.so", "libstdc++", "libgcc_s"}) {
    EXPECT_FALSE(absl::StrContains(shell.child.out(), absent)) << shell.child.out();
  }
}

TEST_F(PreloadTest, AProcessThatUsesNoGpuHasNoConnection) {
  const std::string sockets = "find /proc/$$/fd -lname 'socket:*' ! -name '[012]' | wc -l";
  Program shell = Start("", {"sh", "-c", "true | cat; " + sockets});
  EXPECT_EQ(shell.Answer() + "\n", RunProgram({"sh", "-c", sockets}).out);

  Program program = Start("", {TestProgram("preload_program")});
  const pid_t pid = program.Pid();
  const auto attached = [&] {
    const std::vector<ClientFigures> clients = daemon_.Device().clients;
    return std::any_of(clients.begin(), clients.end(),
                       [&](const ClientFigures& client) { return client.pid == pid; });
  };
  EXPECT_FALSE(attached());
  program.Do({"use 0"});
  EXPECT_TRUE(attached());
}

TEST_F(PreloadTest, TheShimNeedsLibcAlone) {
  const RunResult result = RunProgram({"readelf", "-d", BuildPath("lib/libmembroker_preload.so")});
  Arguments needed;
  for (const absl::string_view line : absl::StrSplit(result.out, '\n')) {
    if (absl::StrContains(line, "(NEEDED)")) needed.emplace_back(line.substr(line.find('[')));
  }
  EXPECT_EQ(needed, Arguments{"[libc.so.6]"}) << result;
}

TEST_F(PreloadTest, AnotherPreloadedLibraryStillFindsTheNextDefinition) {
  Program program = Start("--max 1G", {TestProgram("preload_program"), "dlsym"},
                          {{"LD_PRELOAD", TestProgram("libpreload_neighbour.so")}});
  const std::string maps = ReadFile("/proc/" + std::to_string(program.Pid()) + "/maps");
  EXPECT_TRUE(absl::StrContains(maps, "libpreload_neighbour.so"));
  program.Do({"use 0"});
  EXPECT_EQ(program.Ask("plain 2048"), kOutOfMemory);
}

TEST_F(PreloadTest, AHandleIsChargedWhereItLies) {
  Program program = Job("");
  program.Do({"create_on_host 128", "create_on_1 256"});
  EXPECT_TRUE(Settles(MiB(256), 1));
  EXPECT_EQ(daemon_.Device(0).held, Bytes());
  program.Do({"free", "free"});
  EXPECT_TRUE(Settles(Bytes(), 1));
}

TEST_F(PreloadTest, AProgramsDeviceIsChargedByItsUuid) {
  Program program = Job("--device 1");
  program.Do({"plain 256"});
  EXPECT_TRUE(Settles(MiB(256), 1));
  EXPECT_EQ(daemon_.Device(0).held, Bytes());
}

TEST_F(PreloadTest, AHandleIsChargedOnceUntilItsLastReferenceGoes) {
  Program program = Job("--max 1G");
  program.Do({"create 768", "map 768", "retain", "import"});
  for (const char* step : {"free", "free", "free", "unmap 768"}) {
    EXPECT_EQ(program.Ask("sizes"), "256 1024 1024");
    program.Do({step});
  }
  EXPECT_EQ(program.Ask("sizes"), "1024 1024 1024");
}

TEST_F(PreloadTest, APoolIsChargedForWhatItTakesFromTheDevice) {
  Program program = Job("");
  program.Do({"pool 2", "pool 100", "free", "free"});
  EXPECT_EQ(daemon_.fake_cuda().Used(0), MiB(128));
  EXPECT_TRUE(Settles(MiB(128)));
  program.Do({"destroy_pool"});
  EXPECT_TRUE(Settles(Bytes()));
}

TEST_F(PreloadTest, GraphMemoryIsRefusedAtTheLaunchIfItNoLongerFits) {
  Program program = Job("--max 1G");
  program.Do({"plain 768"});
  EXPECT_EQ(program.Ask("graph 512"), kOutOfMemory);
  EXPECT_EQ(daemon_.fake_cuda().Used(0), MiB(768));
}

TEST_F(PreloadTest, AnUnknownPointerReachesTheDriversFree) {
  Program program = Job("");
  program.Do({"plain 256"});
  EXPECT_EQ(program.Ask("free_unknown 2"), std::to_string(CUDA_ERROR_INVALID_VALUE));
  EXPECT_EQ(daemon_.fake_cuda().Calls(program.Pid(), "cuMemFree"), 1);
  EXPECT_TRUE(Settles(MiB(256)));
}

TEST_F(PreloadTest, AFailedCallChangesNoCharge) {
  Program program = Job("--max 1G");
  program.Do({"plain 256"});
  for (const char* call : {"cuMemAlloc", "cuMemFree"}) {
    daemon_.fake_cuda().Fail(program.Pid(), call, CUDA_ERROR_UNKNOWN);
  }
  EXPECT_EQ(program.Ask("plain 512"), std::to_string(CUDA_ERROR_UNKNOWN));
  EXPECT_EQ(program.Ask("free"), std::to_string(CUDA_ERROR_UNKNOWN));
  EXPECT_EQ(program.Ask("sizes"), "768 1024 1024");
}

TEST_F(PreloadTest, AJobSeesItsOwnCapAndUseWhateverOtherJobsDo) {
  Program job = Start("--max 4G --wait 100ms", {TestProgram("preload_program")});
  job.Do({"use 0", "plain 1024", "hand_over", "use 0"});
  EXPECT_EQ(job.Ask("sizes"), "3072 4096 4096");

  Program other = Job("");
  other.Do({"plain 5120"});
  EXPECT_EQ(job.Ask("sizes"), "3072 4096 4096");
  EXPECT_EQ(other.Finish(), 0);
  EXPECT_EQ(job.Ask("sizes"), "3072 4096 4096");

  job.Do({"plain 3072"});
  EXPECT_EQ(job.Ask("plain 2"), kOutOfMemory);
}

TEST_F(PreloadTest, WithoutItsDaemonAProcessSaysSoAndGetsNoMemory) {
  Program early = Job("--wait 1s");
  early.Do({"plain 2"});
  Program late = Start("--wait 1s", {TestProgram("preload_program")});
  late.Pid();
  daemon_.Stop();

  EXPECT_EQ(early.Ask("plain 256"), kOutOfMemory);
  EXPECT_EQ(early.Said("refused 256 MiB"), 1) << early.child.err();
  EXPECT_NE(late.Ask("use 0"), kDone);
  EXPECT_NE(late.Ask("create 256"), kDone);
  EXPECT_EQ(late.Said("no daemon has answered at '" + daemon_.socket()), 1) << late.child.err();
  EXPECT_EQ(daemon_.fake_cuda().Allocations(), 1);
}

// As JAX does by default. tests/gpu/run/jax_check.py runs the real one.
TEST_F(PreloadTest, JobsThatPreallocateThreeQuartersEachTakeTheSameInAnyOrder) {
  for (const bool all_start_first : {false, true}) {
    std::vector<Program> jobs;
    jobs.reserve(4);
    while (all_start_first && jobs.size() < 4) jobs.push_back(Job("--max 2G"));
    for (size_t turn = 0; turn < 4; ++turn) {
      Program& job = all_start_first ? jobs[3 - turn] : jobs.emplace_back(Job("--max 2G"));
      ASSERT_EQ(job.Ask("sizes"), "2048 2048 2048") << turn;
      job.Do({"plain 1536"});
    }
    EXPECT_TRUE(Settles(GiB(6)));
    for (Program& job : jobs) EXPECT_EQ(job.Finish(), 0);
  }
}

TEST_F(PreloadTest, UnderALoweredCapAProgramReadsNoFreeMemory) {
  daemon_.CliOutput({"domain", "set", "tight", "--max", "4G"});
  Program program = Job("--domain tight --wait 0s");
  program.Do({"plain 1024", "plain 2048"});
  EXPECT_TRUE(Settles(GiB(3)));
  daemon_.CliOutput({"domain", "set", "tight", "--max", "2G"});
  EXPECT_EQ(program.Ask("sizes"), "0 2048 2048");
  EXPECT_EQ(program.Ask("plain 2"), kOutOfMemory);
  program.Do({"free", "plain 1024"});
}

TEST_F(PreloadTest, ARefusalNamesTheDeviceAsStatusDoes) {
  const TestDaemon daemon({.backend = TestBackend::kFakeCuda, .devices = {GiB(8), GiB(8)}});
  Program program{daemon.SpawnCli(
      {"run", "--device", "1", "--max", "1G", "--", TestProgram("preload_program")})};
  program.Do({"use 0"});
  EXPECT_EQ(program.Ask("plain 2048"), kOutOfMemory);
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.Said("refused 2 GiB on device 1: "), 1) << program.child.err();
}

TEST_F(PreloadTest, AGpuThatTheDaemonLacksIsUsedUnchargedUnlessThereIsACap) {
  const TestDaemon daemon({.backend = TestBackend::kFakeCuda,
                           .devices = {GiB(8), GiB(8)},
                           .environment = {{"CUDA_VISIBLE_DEVICES", "0"}}});
  const ChildOptions both{.environment = {{"CUDA_VISIBLE_DEVICES", "0,1"}}};
  Program free{daemon.SpawnCli({"run", "--", TestProgram("preload_program")}, both)};
  free.Do({"use 1", "plain 256", "async 64", "use 1"});
  EXPECT_EQ(free.Finish(), 0);
  EXPECT_EQ(free.Said("does not manage this process's CUDA device 1"), 1) << free.child.err();
  Program capped{
      daemon.SpawnCli({"run", "--max", "1G", "--", TestProgram("preload_program")}, both)};
  capped.Do({"use 1"});
  EXPECT_EQ(capped.Ask("plain 256"), kOutOfMemory);
  EXPECT_EQ(capped.Finish(), 0);
  EXPECT_EQ(capped.Said("does not manage this GPU"), 1) << capped.child.err();
}

TEST_F(PreloadTest, ExtremeSizesReachNoFurtherThanTheCap) {
  Program program = Job("--max 1G");
  EXPECT_EQ(program.Ask("bytes 0"), std::to_string(CUDA_ERROR_INVALID_VALUE));
  program.Do({"bytes 1"});
  for (const uint64_t size : {uint64_t{1} << 63, UINT64_MAX - 1, UINT64_MAX}) {
    EXPECT_EQ(program.Ask(absl::StrCat("bytes ", size)), kOutOfMemory) << size;
  }
  EXPECT_EQ(daemon_.fake_cuda().Allocations(), 1);
  EXPECT_TRUE(Settles(Bytes(512)));
}

TEST_F(PreloadTest, WithoutItsAgentTheShimSaysSoAndGivesNoMemory) {
  const std::string shim = daemon_.folder().Path("libmembroker_preload.so");
  std::filesystem::copy_file(BuildPath("lib/libmembroker_preload.so"), shim);
  Program program{
      daemon_.Spawn({TestProgram("preload_program")}, {.environment = {{"LD_PRELOAD", shim}}})};
  EXPECT_NE(program.Ask("use 0"), kDone);
  EXPECT_NE(program.Ask("create 256"), kDone);
  EXPECT_EQ(program.Said("libmembroker_agent.so"), 1) << program.child.err();
  EXPECT_EQ(daemon_.fake_cuda().Allocations(), 0);
}

}  // namespace
}  // namespace mb::test
