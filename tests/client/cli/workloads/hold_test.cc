// `hold`, and `why` and `evict` on its processes.

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "tests/client/cli/cli_test.h"

namespace mb::test {
namespace {

class HoldTest : public CliTest {
 protected:
  HoldTest() : CliTest({.devices = {GiB(16), GiB(73)}}) {}
};

std::string Pid(const Child& child) { return std::to_string(child.pid()); }

TEST_F(HoldTest, PrintsOneLineAndEndsAfterItsTime) {
  Child hold = Start("hold --domain default --size 3M --for 10ms");
  ASSERT_EQ(hold.Wait(), 0) << hold.err();
  EXPECT_EQ(hold.out(), "held 3 MiB in 'default' on device 0 (pid " + Pid(hold) + ")\n");
  EXPECT_EQ(hold.err(), "");
  EXPECT_EQ(daemon_.Held("default"), Bytes());
}

TEST_F(HoldTest, ASignalMakesItFreeItsMemoryAndExit0) {
  for (const int signal : {SIGINT, SIGTERM}) {
    Child hold = Hold("--domain default --size 25%");
    EXPECT_EQ(daemon_.Held("default"), GiB(4));
    EXPECT_TRUE(Releases(hold, signal));
    const std::vector<EventRecord> activity = daemon_.Activity();
    EXPECT_TRUE(std::any_of(activity.begin(), activity.end(), [&](const EventRecord& event) {
      return event.kind == "free" && event.pid == hold.pid();
    }));
    EXPECT_EQ(daemon_.Held("default"), Bytes());
  }
}

TEST_F(HoldTest, ADeviceIsAnIndexOrAUuid) {
  const Child by_index = Hold("--domain default --size 2M --device 1");
  const Child by_uuid = Hold("--domain default --size 4M --device " + daemon_.Device(1).uuid);
  EXPECT_EQ(daemon_.Held("default", 1), MiB(6));
  EXPECT_EQ(daemon_.Held("default", 0), Bytes());
}

TEST_F(HoldTest, ExtremeSizesGetAClearAnswer) {
  const Child one_byte = Hold("--domain default --size 1");
  for (const char* size : {"9223372036854775808", "18446744073709551615"}) {
    Refuse(std::string("--wait 2m --size ") + size);
    EXPECT_EQ(JsonAt(daemon_.Failures().back().json, "/requested_bytes"), size);
  }
  EXPECT_EQ(daemon_.Device().held, MiB(2));
}

TEST_F(HoldTest, WhatCanNeverFitIsRefusedWithoutWaiting) {
  Do("domain set a --max 1G");
  EXPECT_TRUE(Failed(Try("hold --domain a --size 2G --wait 5m"), 3, {"'a'", "2 GiB", "1 GiB"}));
}

TEST_F(HoldTest, AWaiterIsGrantedWhenThereIsRoomAndRefusedAtItsDeadline) {
  Child holder = Hold("--domain default --size 12G");
  Refuse("--size 8G --wait 50ms");
  Child waiter = Wait("--domain default --size 8G");
  EXPECT_TRUE(Releases(holder));
  EXPECT_TRUE(Holds(waiter));
}

TEST_F(HoldTest, ASignalEndsAWaiterAndItLeavesTheQueue) {
  const Child holder = Hold("--domain default --size 12G");
  for (const int signal : {SIGINT, SIGTERM}) {
    Child waiter = Wait("--domain default --size 8G");
    waiter.Signal(signal);
    EXPECT_EQ(waiter.Wait(), 1);
    EXPECT_EQ(waiter.out(), "");
    EXPECT_TRUE(Has(waiter.err(), {"interrupted"}));
    EXPECT_TRUE(Eventually([&] { return daemon_.Device().waiters == 0; }));
  }
}

TEST_F(HoldTest, AWaiterExits4WhenTheDaemonShutsDown) {
  const Child holder = Hold("--domain default --size 12G");
  Child waiter = Wait("--domain default --size 8G");
  daemon_.Stop();
  EXPECT_EQ(waiter.Wait(), 4) << waiter.err();
}

TEST_F(HoldTest, AHolderOutlivesARestartAndExits4IfItsDaemonIsStopped) {
  Child restored = Hold("--domain default --size 2M");
  daemon_.Restart();
  restored.Signal(SIGTERM);
  EXPECT_EQ(restored.Wait(), 0) << restored.err();

  Child unanswered = Hold("--domain default --size 2M");
  daemon_.Signal(SIGSTOP);
  unanswered.Signal(SIGTERM);
  EXPECT_EQ(unanswered.Wait(), 4);
  EXPECT_TRUE(Has(unanswered.err(), {"no answer in 5 s"}));
  daemon_.Signal(SIGCONT);
  EXPECT_TRUE(Eventually([&] { return daemon_.Held("default").zero(); }));
}

TEST_F(HoldTest, AWaiterOutlastsADaemonThatIsKilled) {
  Child holder = Hold("--domain default --size 12G");
  Child waiter = Wait("--domain default --size 8G");
  daemon_.Stop(SIGKILL);
  EXPECT_EQ(waiter.Wait(std::chrono::milliseconds(200)), std::nullopt) << waiter.err();
  holder.Signal(SIGTERM);
  daemon_.Restart();
  EXPECT_EQ(holder.Wait(), 0) << holder.err();
  EXPECT_TRUE(Holds(waiter));
}

TEST_F(HoldTest, ADaemonWithoutDescriptorsIsAFailureAndNotBadUsage) {
  Do("status");
  const rlimit limit{64, 64};
  ASSERT_EQ(prlimit(daemon_.pid(), RLIMIT_NOFILE, &limit, nullptr), 0);
  std::vector<Child> holders;
  do {
    holders.push_back(Start("hold --domain default --size 2M"));
  } while (holders.size() < 64 && holders.back().ReadLine());
  EXPECT_EQ(holders.back().Wait(), 1) << holders.back().err();
  EXPECT_TRUE(Has(holders.back().err(), {"no descriptors are left"}));
}

TEST_F(HoldTest, ARelativeSocketWorksInAFolderWhosePathIsTooLongForOne) {
  const std::string deep = daemon_.folder().Path(std::string(120, 'd'));
  std::filesystem::create_directory(deep);
  const RunResult result =
      RunProgram({"sh", "-c", R"(cd "$0" && exec "$@")", deep, CliProgram(), "--socket",
                  "../broker.sock", "hold", "--domain", "default", "--size", "2M", "--for", "0"});
  EXPECT_EQ(result.exit_code, 0) << result;
}

TEST_F(HoldTest, OneDomainTakesAllButTheOthersGuarantees) {
  for (const std::string name : {"a", "b", "c", "d"}) {
    Do("domain set " + name + " --min 2G --max 12G");
  }
  const Child a = Hold("--domain a --size 10G");
  EXPECT_TRUE(Failed(Try("hold --domain a --size 2M"), 3));
  const Child b = Hold("--domain b --size 2G");
  const Child c = Hold("--domain c --size 2G");
  const Child d = Hold("--domain d --size 2G");
  EXPECT_EQ(daemon_.Device().held, GiB(16));
}

TEST_F(HoldTest, APeakNeverFailsARequestThatFits) {
  Child settled = Hold("--domain default --device 1 --peak 60G --size 20G");
  Child second = Hold("--domain default --device 1 --peak 60G --size 30G");
  EXPECT_EQ(Values(Do("status --json"), "/devices/1", "held_bytes clients/0/peak_bytes"),
            "53687091200 64424509440");
  EXPECT_TRUE(Releases(settled));
  EXPECT_TRUE(Releases(second));
}

TEST_F(HoldTest, AnIdleGuaranteeIsNotLentToASibling) {
  Do("domain set p --max 10G");
  Do("domain set p/a --min 4G");
  Do("domain set p/b");
  const Child sibling = Hold("--domain p/b --size 6G");
  EXPECT_TRUE(Failed(Try("hold --domain p/b --size 2M"), 3, {"'p'"}));
  Do("hold --domain p/a --size 4G --for 0");
}

TEST_F(HoldTest, TwoPeaksUnderOneCapTakeTurns) {
  Do("domain set p --max 10G");
  Do("domain set p/a");
  Do("domain set p/b");
  Child first = Hold("--domain p/a --peak 8G --size 5G");
  // It would fit, but then neither could reach its peak.
  Child second = Wait("--domain p/b --peak 8G --size 5G");
  EXPECT_TRUE(Releases(first));
  EXPECT_TRUE(Holds(second));
  EXPECT_TRUE(daemon_.Failures().empty());
}

TEST_F(HoldTest, WhySaysSoIfThereIsNothingToExplain) {
  for (const char* command : {"why", "why default", "why 12345"}) {
    EXPECT_TRUE(Has(Do(command), {"refus"})) << command;
  }
}

TEST_F(HoldTest, WhyExplainsAPresentWait) {
  Do("domain set a --max 1G");
  const Child holder = Hold("--domain a --size 768M");
  const Child waiter = Wait("--domain a --size 640M");
  for (const std::string& subject : {Pid(waiter), std::string("a"), std::string()}) {
    EXPECT_TRUE(Has(Do("why " + subject),
                    {"wait", Pid(waiter), "640 MiB", "1 GiB", "384 MiB", Pid(holder), "768 MiB"}));
  }
}

TEST_F(HoldTest, WhyExplainsARefusalAfterItsProcessesHaveExited) {
  Do("domain set 2024 --max 1G");
  Child holder = Hold("--domain 2024 --size 768M");
  Child refused = Start("hold --domain 2024 --size 640M");
  EXPECT_EQ(refused.Wait(), 3);
  EXPECT_TRUE(Releases(holder));
  Refuse();

  for (const std::string& subject : {Pid(refused), std::string("2024/")}) {
    EXPECT_TRUE(Has(Do("why " + subject),
                    {Pid(refused), "640 MiB", "1 GiB", "384 MiB", Pid(holder), "768 MiB"}));
  }
  EXPECT_TRUE(Has(Do("why"), {"1 TiB"}));
}

TEST_F(HoldTest, EvictEndsOneHolderAndRecordsWhoDidIt) {
  Child victim = Hold("--domain default --size 64M");
  Child other = Hold("--domain default --size 32M");
  Child evict = Start("evict " + Pid(victim));
  EXPECT_EQ(evict.Wait(), 0) << evict.err();
  EXPECT_EQ(evict.out(), "evicted pid " + Pid(victim) + "\n");
  EXPECT_EQ(victim.Wait(), 0);
  EXPECT_EQ(daemon_.Held("default"), MiB(32));
  EXPECT_TRUE(Has(RowWith(Do("events --ring activity"), "eviction"),
                  {Pid(victim) + " default", "by pid " + Pid(evict)}));
  EXPECT_TRUE(Releases(other));
}

TEST_F(HoldTest, EvictEndsADomainsHoldersAndKillsOneThatDoesNotListen) {
  Do("domain set a/b");
  Child polite = Hold("--domain a --size 2M");
  Child stopped = Hold("--domain a/b --size 2M");
  stopped.Signal(SIGSTOP);
  EXPECT_TRUE(Has(Do("evict a"), {Pid(polite), Pid(stopped)}));
  EXPECT_EQ(daemon_.Held("a"), Bytes());
  EXPECT_EQ(polite.Wait(), 0);
  EXPECT_EQ(stopped.Wait(), 128 + SIGKILL);
}

TEST_F(HoldTest, EvictSparesAProcessThatIsNoClient) {
  Child bystander({"cat"});
  EXPECT_TRUE(Failed(Try("evict " + Pid(bystander)), 2, {Pid(bystander)}));
  bystander.CloseInput();
  EXPECT_EQ(bystander.Wait(), 0);
}

class GpuHoldTest : public CliTest {
 protected:
  GpuHoldTest() : CliTest({.backend = TestBackend::kFakeCuda, .devices = {GiB(1), GiB(1)}}) {}

  RunResult HoldWith(const Environment& environment) const {
    return daemon_.Cli(Words("hold --domain default --size 4M --device 1 --for 0"), {environment});
  }
};

TEST_F(GpuHoldTest, KernelsWriteAndVerifyTheMemory) {
  Child hold = Hold("--domain default --size 4M --device 1");
  EXPECT_EQ(daemon_.fake_cuda().Calls(hold.pid(), "cuLaunchKernel"), 1U);
  EXPECT_TRUE(Releases(hold));
  EXPECT_GT(daemon_.fake_cuda().Calls(hold.pid(), "cuLaunchKernel"), 1U);
}

TEST_F(GpuHoldTest, TheIndexIsTheDaemonsWhateverTheProcessSees) {
  EXPECT_TRUE(Has(HoldWith({{"CUDA_VISIBLE_DEVICES", "1"}}).out, {"on device 1"}));
  const RunResult hidden = HoldWith({{"CUDA_VISIBLE_DEVICES", "0"}});
  EXPECT_NE(hidden.exit_code, 0);
  EXPECT_TRUE(Has(hidden.err, {FakeCuda::Uuid(1)}));
}

TEST_F(GpuHoldTest, ADriverFaultIsAFailureAndLeavesNothingHeld) {
  EXPECT_TRUE(Failed(HoldWith({{"MEMBROKER_FAKE_CUDA_FAIL", "cuLaunchKernel:1:719"}}), 1,
                     {"cuLaunchKernel"}));
  EXPECT_TRUE(Eventually([&] { return daemon_.Held("default", 1).zero(); }));
}

}  // namespace
}  // namespace mb::test
