// The library within a process: races, forks, exits, device ordinals, and its exported symbols.

#include <sstream>
#include <vector>

#include "tests/client/library/fixture.h"
#include "tests/support/backing_calls.h"

namespace mb::test {
namespace {

const std::string kRefused = "error " + std::to_string(MEMBROKER_ERROR_OUT_OF_MEMORY) + " ";

using ProcessTest = EachBackendTest;
MB_ON_EACH_BACKEND(ProcessTest);

TEST_P(ProcessTest, SixteenCallersGetExactlyOneGrantARound) {
  std::vector<Actor> callers;
  callers.reserve(16);
  while (callers.size() < 16) callers.emplace_back(daemon_, "capped");
  for (int round = 0; round < 200; ++round) {
    for (Actor& caller : callers) caller.WriteLine("allocate " + std::to_string(600_MiB));
    std::vector<Actor*> granted;
    for (Actor& caller : callers) {
      const std::string answer = caller.Answer();
      if (answer == "ok") granted.push_back(&caller);
      ASSERT_TRUE(answer == "ok" || answer.starts_with(kRefused)) << answer;
    }
    ASSERT_EQ(granted.size(), 1) << "round " << round;
    ASSERT_EQ(granted[0]->Do("free"), "ok");
  }
  EXPECT_EQ(Held(), 0);
}

TEST_P(ProcessTest, ForkedChildrenInheritNothingAndFreeNothing) {
  Actor parent(daemon_, "capped");
  ASSERT_EQ(parent.Do("allocate", 256_MiB), "ok");
  ASSERT_EQ(parent.Do("block", 256), "ok");
  const uint64_t held = Held();
  for (int child = 0; child < 4; ++child) EXPECT_EQ(parent.Do("fork"), "ok 0") << parent.err();
  EXPECT_EQ(Held(), held);
  EXPECT_EQ(parent.Do("allocate", 2_MiB), "ok");

  std::vector<pid_t> children(4);
  for (pid_t& child : children) child = std::stoi(parent.Do("fork linger").substr(3));
  parent.Signal(SIGKILL);
  EXPECT_TRUE(Eventually([&] { return Held() == 0; }));
  for (const pid_t child : children) EXPECT_EQ(kill(child, 0), 0);
}

TEST_P(ProcessTest, ExitsCleanlyWithLiveHandlesWhateverTheDaemonDoes) {
  for (const int signal : {SIGCONT, SIGSTOP, SIGKILL}) {
    Actor actor(daemon_, "capped");
    ASSERT_EQ(actor.Do("allocate", 2_MiB), "ok");
    ASSERT_EQ(actor.Do("block", 256), "ok");
    ASSERT_EQ(actor.Do("hold"), "ok");
    daemon_.Signal(signal);
    actor.CloseInput();
    EXPECT_EQ(actor.Wait(), 0);
    EXPECT_EQ(actor.err(), "");
    daemon_.Signal(SIGCONT);
  }
}

TEST(ManyProcessesTest, ClientsExitWhileTheirFreesAreInFlight) {
  const TestDaemon daemon({.devices = {GiB(16)}});
  std::vector<Actor> clients;
  clients.reserve(64);
  while (clients.size() < 64) clients.emplace_back(daemon, "default");
  for (Actor& client : clients) client.WriteLine("exit-while-freeing 100");
  for (Actor& client : clients) {
    EXPECT_EQ(client.Wait(120s), 0) << client.out();
    EXPECT_EQ(client.err(), "");
  }
  EXPECT_TRUE(Eventually([&] { return daemon.Device().held.zero(); }));
}

class FourGpusTest : public testing::Test {
 protected:
  TestDaemon daemon_{{.backend = TestBackend::kFakeCuda, .devices = std::vector(4, GiB(8))}};
  Actor actor_{daemon_, "default", {.environment = {{"CUDA_VISIBLE_DEVICES", "2,3"}}}};
};

TEST_F(FourGpusTest, OrdinalsAreTheProcesssOwn) {
  ASSERT_EQ(actor_.Do("allocate", 2_MiB, 0), "ok");
  EXPECT_EQ(daemon_.Device(2).held, MiB(2));
  EXPECT_EQ(daemon_.Device(0).held, Bytes());
  EXPECT_EQ(daemon_.fake_cuda().Calls(actor_.pid(), "cuDevicePrimaryCtxRetain"), 1);
  EXPECT_EQ(actor_.Do("find " + FakeCuda::Uuid(3)), "ok 1");
  EXPECT_TRUE(Mentions(actor_.Do("allocate", 2_MiB, 2), "no device 2"));
}

TEST_F(FourGpusTest, StaticObjectsLeaveTheDriverAloneAtExit) {
  ASSERT_EQ(actor_.Do("allocate", 2_MiB), "ok");
  ASSERT_EQ(actor_.Do("block", 256), "ok");
  const pid_t pid = actor_.pid();
  const uint64_t calls = daemon_.fake_cuda().Calls(pid);
  actor_.CloseInput();
  ASSERT_EQ(actor_.Wait(), 0);
  EXPECT_EQ(daemon_.fake_cuda().Calls(pid), calls);
}

TEST_F(FourGpusTest, AHiddenGpuIsNamedByItsUuid) {
  const std::string hidden = FakeCuda::Uuid(1);
  EXPECT_TRUE(Mentions(actor_.Do("find " + hidden), "cannot see device 1 (" + hidden));
  EXPECT_TRUE(Mentions(actor_.Do("allocate", 2_MiB, membroker::DaemonDevice(1)), hidden));
  EXPECT_TRUE(Mentions(actor_.Do("find GPU-nonesuch"), "no device 'GPU-nonesuch'"));
  EXPECT_EQ(daemon_.Device(1).held, Bytes());
}

TEST_F(FourGpusTest, AGuaranteeAppliesOnlyOnTheVisibleGpus) {
  const std::string job = actor_.Do("guarantee", 1_GiB).substr(3);
  EXPECT_EQ(daemon_.Device(2).Domain(job).min, GiB(1));
  for (const DomainFigures& domain : daemon_.Device(0).domains) EXPECT_EQ(domain.min, Bytes());
}

TEST_F(FourGpusTest, ADryRunMakesNoDriverCall) {
  const FakeCuda& machine = daemon_.fake_cuda();
  const int device = membroker::DaemonDevice(2);
  ASSERT_EQ(actor_.Do("lazy", 6_GiB, device), "ok");
  ASSERT_EQ(actor_.Do("lazy", 6_GiB, device), "ok");
  ASSERT_EQ(actor_.Do("free"), "ok");
  EXPECT_EQ(actor_.Do("peak", device), "ok " + std::to_string(12_GiB));
  EXPECT_EQ(machine.Calls(actor_.pid()), 0);

  // An ordinal has to be looked up, but that takes no context.
  ASSERT_EQ(actor_.Do("lazy", 2_MiB, 0), "ok");
  EXPECT_EQ(machine.Calls(actor_.pid(), "cuDevicePrimaryCtxRetain"), 0);
  EXPECT_EQ(machine.Calls(daemon_.pid(), DriverCalls().create), 0);
  ASSERT_EQ(actor_.Do("resolve"), "ok");
  EXPECT_EQ(machine.Calls(daemon_.pid(), DriverCalls().create), 1);
}

TEST(AbiTest, TheLibraryExportsOnlyItsCApi) {
  const RunResult symbols = RunProgram(
      {"nm", "--dynamic", "--defined-only", "--just-symbols", BuildPath("lib/libmembroker.so")});
  EXPECT_TRUE(Mentions(symbols.out, "membroker_connect@")) << symbols;
  std::istringstream lines(symbols.out);
  for (std::string name; std::getline(lines, name);) {
    EXPECT_TRUE(name.starts_with("membroker_") || name == "MEMBROKER_0") << name;
  }
}

TEST(AbiTest, ACProgramUsesIt) {
  const TestDaemon daemon({.config = kDomains});
  Child program = daemon.Spawn({TestProgram("library_c_client")});
  EXPECT_EQ(program.Wait(), 0) << program.err();
  EXPECT_EQ(daemon.Failures().at(0).action, "retry");
}

TEST_P(ProcessTest, TheQuickstartRuns) {
  Child program = daemon_.Spawn({BuildPath("examples/quickstart")});
  EXPECT_EQ(program.Wait(), 0) << program.err();
  EXPECT_TRUE(Mentions(program.out(), "dropping the cache"));
  EXPECT_TRUE(Mentions(program.out(), "refused (never_fits)"));
}

}  // namespace
}  // namespace mb::test
