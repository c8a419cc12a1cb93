// Slack, waits and refusals under the shim, and the emptying of caches.

#include <csignal>

#include "tests/client/preload/fixture.h"

namespace mb::test {
namespace {

TEST_F(PreloadTest, ARunOfSmallAllocationsTakesFewCallsToTheDaemon) {
  Program program = Job("");
  program.Do(Arguments(500, "plain 2"));
  EXPECT_TRUE(Settles(MiB(1000)));
  EXPECT_LE(Records("grant"), 25);
  program.Do({"free_all"});
  EXPECT_TRUE(Settles(Bytes()));
  EXPECT_LE(Records("free"), 100);
}

TEST_F(PreloadTest, SlackGoesBackUnderPressureThoughTheProgramNeverRests) {
  Program busy = Job("--domain tight");
  busy.Do({"plain 512", "churn", "free"});
  Program waiter = Job("--domain tight");
  EXPECT_EQ(waiter.Ask("plain 1020"), kDone);
}

TEST_F(PreloadTest, ARequestWaitsInsideTheCallAndSaysSoOnce) {
  Program holder = Job("--domain tight");
  Program waiter = Job("--domain tight");
  for (int round = 0; round < 2; ++round) {
    holder.Do({"plain 768"});
    waiter.Tell("plain 512");
    ASSERT_TRUE(Eventually([&] {
      const std::string status = daemon_.CliOutput({"status", "--json"});
      return std::stoi(JsonAt(status, "/devices/0/queue/0/waited_ms").value_or("0")) > 1500 &&
             waiter.Said("waiting for") > 0;
    }));
    EXPECT_EQ(daemon_.fake_cuda().Used(0), MiB(768));
    holder.Do({"free"});
    EXPECT_EQ(waiter.Answer(), kDone);
    waiter.Do({"free"});
  }
  EXPECT_EQ(waiter.Said("waiting for 512 MiB"), 1) << waiter.child.err();
  EXPECT_EQ(waiter.Said("'tight'"), 1) << waiter.child.err();
  EXPECT_EQ(waiter.Said("refused"), 0);
}

TEST_F(PreloadTest, ARequestIsRefusedAtItsDeadline) {
  Program holder = Job("--domain tight");
  holder.Do({"plain 768"});
  Program waiter = Job("--domain tight --wait 100ms");
  EXPECT_EQ(waiter.Ask("plain 512"), kOutOfMemory);
  EXPECT_EQ(waiter.Finish(), 0);
  EXPECT_EQ(waiter.Said("refused 512 MiB"), 1) << waiter.child.err();
}

TEST_F(PreloadTest, ARefusalIsOneLineHoweverOftenTheFrameworkTriesAgain) {
  Program program = Job("--max 1G --quiet");
  for (int attempt = 0; attempt < 3; ++attempt) EXPECT_EQ(program.Ask("plain 2048"), kOutOfMemory);
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.Said(""), 1) << program.child.err();
  EXPECT_EQ(program.Said("refused 2 GiB"), 1);
  EXPECT_EQ(program.Said("1 GiB max"), 1) << program.child.err();
}

TEST_F(PreloadTest, ARefusalThatTheFrameworkRecoversFromIsNotMentioned) {
  Program program = Job("--max 1G --quiet");
  program.Do({"plain 768"});
  program.Tell("plain 512\nfree\nplain 512");
  for (const std::string& result : {kOutOfMemory, kDone, kDone})
    EXPECT_EQ(program.Answer(), result);
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.child.err(), "");
}

TEST_F(PreloadTest, ADriverThatIsFullForAMomentIsAReasonToWait) {
  Program program = Job("");
  daemon_.fake_cuda().Fail(program.Pid(), "cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY, 1, 3);
  EXPECT_EQ(program.Ask("plain 256"), kDone);
  EXPECT_TRUE(Settles(MiB(256)));
}

TEST_F(PreloadTest, APoolIsTrimmedUnderPressure) {
  Program holder = Job("--domain tight");
  holder.Do({"pool 64", "pool 704", "free"});
  EXPECT_TRUE(Settles(MiB(768)));
  Program waiter = Job("--domain tight");
  EXPECT_EQ(waiter.Ask("plain 768"), kDone);
  EXPECT_EQ(daemon_.fake_cuda().Used(0), MiB(64 + 768));
}

TEST_F(PreloadTest, CtrlCEndsAWaitAndReachesTheProgramsOwnHandler) {
  Program holder = Job("--domain tight");
  holder.Do({"plain 768"});
  Program waiter = Start("--domain tight", {TestProgram("host"), "python3",
                                            TestProgram("preload_framework.py"), "torch"});
  const pid_t pid = waiter.Pid();
  waiter.Tell("keep_until_interrupted 512");
  ASSERT_TRUE(Eventually([&] { return waiter.Said("waiting for") > 0; }));
  kill(pid, SIGINT);
  EXPECT_EQ(waiter.Answer(), kOutOfMemory);
  holder.Do({"free"});
  EXPECT_TRUE(Settles(Bytes()));
  waiter.Do({"keep 512"});
  EXPECT_EQ(waiter.Finish(), 0) << waiter.child.err();
}

class CacheTest : public PreloadTest, public testing::WithParamInterface<const char*> {
 protected:
  Program Framework() const {
    return Start("--domain tight",
                 {TestProgram("host"), "python3", TestProgram("preload_framework.py"), GetParam()});
  }
};

INSTANTIATE_TEST_SUITE_P(Each, CacheTest, testing::Values("torch", "cupy"),
                         [](const auto& name) { return name.param; });

TEST_P(CacheTest, AnIdleCacheIsEmptiedForAWaiterAndNotBefore) {
  Program framework = Framework();
  Program waiter = Job("--domain tight");
  framework.Do({"keep 64"});
  for (int round = 0; round < 2; ++round) {
    framework.Do({"cache 704"});
    EXPECT_TRUE(Settles(MiB(768)));
    EXPECT_EQ(framework.Ask("cached"), "704");
    waiter.Do({"plain 768", "free"});
    EXPECT_EQ(framework.Ask("cached"), "0");
    EXPECT_TRUE(Settles(MiB(64)));
  }
  EXPECT_EQ(framework.Finish(), 0) << framework.child.err();
}

TEST_P(CacheTest, ACacheIsLeftAloneDuringACapture) {
  Program framework = Framework();
  framework.Do({"cache 768", "begin_capture"});
  Program waiter = Job("--domain tight");
  waiter.Tell("plain 768");
  ASSERT_TRUE(Eventually([&] { return waiter.Said("waiting for") > 0; }));
  EXPECT_GT(Records("ask"), 0);
  EXPECT_EQ(framework.Ask("cached"), "768");
  EXPECT_EQ(framework.Ask("end_capture"), kDone);
  EXPECT_EQ(waiter.Answer(), kDone);
}

TEST_P(CacheTest, AfterAShortageACacheIsEmptiedBeforePythonBeginsToExit) {
  Program framework = Framework();
  Program waiter = Job("--domain tight");
  framework.Do({"cache 768"});
  waiter.Do({"plain 768", "free"});
  framework.Do({"cache 64"});
  const pid_t pid = framework.Pid();
  EXPECT_EQ(framework.Finish(), 0) << framework.child.err();
  EXPECT_EQ(daemon_.fake_cuda().Calls(pid, "cuMemFree"), 2);
}

TEST_P(CacheTest, PythonExitsCleanlyWhileItsCacheIsBeingWatched) {
  Program framework = Framework();
  framework.Do({"keep 768"});
  Program waiter = Job("--domain tight");
  waiter.Tell("plain 768");
  framework.Do({"await_reading"});
  EXPECT_EQ(framework.Finish(), 0) << framework.child.err();
  EXPECT_EQ(waiter.Answer(), kDone);
}

TEST_P(CacheTest, PythonExitsThoughADaemonThreadWaitsInsideTheAllocator) {
  Program holder = Job("--domain tight");
  holder.Do({"plain 512"});
  Program framework = Framework();
  framework.Do({"keep 256", "block_emptying 512"});
  EXPECT_EQ(framework.Finish(), 0) << framework.child.err();
  EXPECT_TRUE(Settles(MiB(512)));
}

}  // namespace
}  // namespace mb::test
