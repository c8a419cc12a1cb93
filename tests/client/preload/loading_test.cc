// The shim and the agent stay out of the program's way.

#include "tests/client/preload/fixture.h"

namespace mb::test {
namespace {

class LoadingTest : public PreloadTest {
 protected:
  // What the script prints. `own` stands for the symbols that the whole process sees.
  std::string Python(const std::string& script) const {
    Program program = Start("--max 1G --quiet",
                            {TestProgram("host"), "python3", "-uWignore", "-c",
                             "import os, sys\nfrom ctypes import *\nown = CDLL(None)\n" + script});
    EXPECT_EQ(program.Finish(), 0);
    EXPECT_EQ(program.child.err(), "");
    return program.child.out();
  }
};

TEST_F(LoadingTest, TheAgentDoesNotBindToTheProgramsLibraries) {
  Program program =
      Start("--max 1G", {"sh", "-c", R"(LD_PRELOAD="$LD_PRELOAD:$0" exec "$1")",
                         TestProgram("libpreload_rival.so"), TestProgram("preload_program")});
  program.Do({"use 0", "plain 256"});
  EXPECT_EQ(program.Ask("sizes"), "768 1024 1024");
  EXPECT_EQ(program.Finish(), 0);
}

TEST_F(LoadingTest, TheProgramSeesNoneOfTheAgentsSymbols) {
  EXPECT_EQ(Python(R"(
print(CDLL("libcuda.so.1").cuInit(0), hasattr(own, "nghttp2_submit_request"), hasattr(own, "membroker_connect"))
)"),
            "0 False False\n");
}

TEST_F(LoadingTest, AProbeForTheDriverDoesNotFindTheShim) {
  EXPECT_EQ(Python(R"(
print(hasattr(own, "cuInit"))
CDLL("libcuda.so.1", RTLD_GLOBAL)
print(hasattr(own, "cuInit"))
)"),
            "False\nTrue\n");
}

TEST_F(LoadingTest, AForkedChildGetsNoMemoryAndLeavesItsParentWhole) {
  EXPECT_EQ(Python(R"(
driver, context = CDLL("libcuda.so.1"), c_void_p()
driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(byref(context), 0), driver.cuCtxSetCurrent(context)
allocate = lambda mib: driver.cuMemAlloc_v2(byref(c_uint64()), c_size_t(mib << 20))
print(allocate(256))
if os.fork() == 0:
    sys.exit(allocate(2))
print(os.waitstatus_to_exitcode(os.wait()[1]), allocate(768))
)"),
            absl::StrCat("0\n", CUDA_ERROR_NOT_INITIALIZED, " 0\n"));
}

TEST_F(LoadingTest, ADaemonThatInheritsTheShimIsLeftAlone) {
  Program shell = Start("--quiet", {"sh", "-c", "echo $LD_PRELOAD"});
  const TestDaemon daemon(
      {.backend = TestBackend::kFakeCuda, .environment = {{"LD_PRELOAD", shell.Answer()}}});
  Program program{daemon.SpawnCli({"run", "--", TestProgram("preload_program")})};
  program.Do({"use 0", "plain 8"});
  EXPECT_TRUE(Eventually([&] { return daemon.Device().held == MiB(8); })) << daemon.Log();
}

TEST_F(LoadingTest, APipeEndsWhenTheCommandClosesIt) {
  const std::string script =
      R"(exec 3<&0; "$0" run -- sh -c 'exec >&-; read x <&3' | (cat; echo end))";
  Program pipeline{daemon_.Spawn({"sh", "-c", script, CliProgram()})};
  EXPECT_EQ(pipeline.Answer(), "end");
  EXPECT_EQ(pipeline.Finish(), 0);
}

TEST_F(LoadingTest, AProcessThatComesTooLateHearsThatItsJobHasEnded) {
  Program first = Start("", {"sh", "-c", "echo $MEMBROKER_DOMAIN"});
  const std::string job = first.Answer();
  ASSERT_EQ(first.Finish(), 0);
  ASSERT_TRUE(Eventually([&] { return !absl::StrContains(daemon_.CliOutput({"status"}), job); }));
  Program late = Start("", {"env", "MEMBROKER_DOMAIN=" + job, TestProgram("preload_program")});
  EXPECT_NE(late.Ask("use 0"), kDone);
  EXPECT_EQ(late.Said("'" + job + "' has ended"), 1) << late.child.err();
}

}  // namespace
}  // namespace mb::test
