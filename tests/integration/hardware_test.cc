// Compute modes, MPS, MIG, memory that is shared with the host, and resets, over the stand-in
// driver.

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/os/socket_path.h"
#include "tests/client/preload/fixture.h"
#include "tests/integration/expect.h"
#include "tests/integration/raw_client.h"

namespace mb::test {
namespace {

using fake_cuda::ComputeMode;
using fake_cuda::Hardware;

constexpr Hardware kExclusive{.mode = ComputeMode::kExclusiveProcess};
constexpr const char* kRetain = "cuDevicePrimaryCtxRetain";
const Environment kNoNvml = {{"MEMBROKER_FAKE_CUDA_FAIL", "nvmlInit:1:9"}};

std::string MigUuid(int device) { return "MIG" + FakeCuda::Uuid(device).substr(3); }

class HardwareTest : public testing::Test {
 protected:
  // Starts a daemon on a machine with one device of 8 GiB for each of `kinds`.
  void Start(const std::vector<Hardware>& kinds, DaemonOptions options = {}) {
    options.backend = TestBackend::kFakeCuda;
    options.devices = std::vector(kinds.size(), GiB(8));
    daemon_.emplace(options);
    daemon_->Stop();
    for (int device = 0; const Hardware& kind : kinds) cuda().SetHardware(device++, kind);
    daemon_->Restart();
    observer_.emplace(*daemon_, "default");
  }

  FakeCuda& cuda() { return daemon_->fake_cuda(); }
  uint64_t Calls(const std::string& function) { return cuda().Calls(daemon_->pid(), function); }

  // A job with a context on its first device.
  Program Job(const Environment& environment = {}) {
    Program job{daemon_->SpawnCli({"run", "--", TestProgram("preload_program"), "link"},
                                  {.environment = environment})};
    job.Do({"use 0"});
    return job;
  }
  bool OutsideProgramWorks() { return RawClient(*daemon_).Do("take", MiB(2).count()) == "ok"; }
  bool BackingBecomes(v1::Backing backing) {
    return Eventually([&] { return observer_->Device().device().backing() == backing; });
  }
  bool UnmanagedBecomes(Bytes size, int device = 0) {
    return Eventually([&] { return Bytes(observer_->Device(device).unmanaged_bytes()) == size; });
  }

  std::optional<TestDaemon> daemon_;
  std::optional<RawClient> observer_;
};

TEST_F(HardwareTest, InExclusiveModeNoSettingMakesTheDaemonTakeTheGpu) {
  for (const DaemonOptions& options :
       {DaemonOptions{.backing = BackingPolicy::kAuto},
        DaemonOptions{.backing = BackingPolicy::kIpc},
        DaemonOptions{.environment = kNoNvml, .backing = BackingPolicy::kAuto}}) {
    Start({kExclusive}, options);
    EXPECT_TRUE(FailsWith(observer_->Try("Allocate", "size_bytes: 1 backing: BACKING_IPC"),
                          absl::StatusCode::kInternal, {"exclusive-process mode", "vmm"}));
    EXPECT_EQ(observer_->Device().unhealthy(), "");
    // Its test allocation is a plain buffer, as that of `hold` is.
    EXPECT_TRUE(Mentions(daemon_->CliOutput({"doctor"}),
                         {"WARN  modes", "exclusive-process", "-c DEFAULT", "ok    device 0"}));
    EXPECT_TRUE(OutsideProgramWorks());
    Job().Do({"plain 64"});
    EXPECT_EQ(Calls(kRetain), 0U);
  }
}

TEST_F(HardwareTest, DoctorNamesTheModeThatKeepsItOffAGpu) {
  Start({kExclusive, {.mode = ComputeMode::kProhibited}}, {.backing = BackingPolicy::kIpc});
  const Program owner = Job();
  const RunResult result = daemon_->Cli({"doctor"});
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_TRUE(Mentions(
      result.out, {FakeCuda::Uuid(1) + " is in prohibited mode", "FAIL  device 0", "FAIL  device 1",
                   "exclusive-process mode and taken", "wait for the one that has it"}));
  EXPECT_EQ(observer_->Device(1).unhealthy(), "");
  EXPECT_EQ(Calls(kRetain), 0U);
}

TEST_F(HardwareTest, WhenTheModeChangesTheDaemonKeepsItsContextOnlyForSegmentsInUse) {
  Start({{}}, {.backing = BackingPolicy::kIpc});
  const uint64_t in_use = observer_->Hold(MiB(4));
  ASSERT_TRUE(observer_->Free(observer_->Hold(MiB(8)), "unmapped: true").ok());

  cuda().SetHardware(0, kExclusive);
  ASSERT_TRUE(BackingBecomes(v1::BACKING_VMM));
  EXPECT_TRUE(Eventually([&] { return cuda().Used(0) == MiB(4); }));
  EXPECT_EQ(Calls("cuDevicePrimaryCtxRelease"), 0U);
  ASSERT_TRUE(observer_->Free(in_use, "unmapped: true").ok());
  EXPECT_TRUE(Eventually([&] { return OutsideProgramWorks(); }));

  cuda().SetHardware(0, {});
  ASSERT_TRUE(BackingBecomes(v1::BACKING_IPC));
  EXPECT_EQ(observer_->Allocate(MiB(2)).grant().segments(0).ipc_handle().size(), 64U);
}

TEST_F(HardwareTest, ARequestRightAfterAChangeOfModeMakesNoContext) {
  Start({{}}, {.backing = BackingPolicy::kAuto});
  cuda().SetHardware(0, kExclusive);
  EXPECT_FALSE(observer_->Try("Allocate", "size_bytes: 1 backing: BACKING_IPC").ok());
  EXPECT_EQ(Calls(kRetain), 0U);
}

TEST_F(HardwareTest, TheMemoryOfMpsClientsCountsOnce) {
  // With a context the daemon is in NVML's list, and so trusts it in any PID namespace.
  Start({{.mps = true}}, {.backing = BackingPolicy::kIpc});
  RawClient charged(*daemon_, "default");
  ASSERT_TRUE(charged.Try("Reserve", absl::StrCat("size_bytes: ", GiB(2).count())).ok());
  const Bytes context = MiB(640);
  ASSERT_EQ(charged.Do("take", (GiB(2) + context).count()), "ok");
  RawClient outside(*daemon_);
  ASSERT_EQ(outside.Do("take", GiB(1).count()), "ok");

  ASSERT_TRUE(Eventually([&] {
    const v1::DeviceStatus device = observer_->Device();
    return device.unmanaged_size() > 0 && device.unmanaged(0).pid() == outside.pid();
  }));
  EXPECT_TRUE(UnmanagedBecomes(GiB(1) + context));
}

TEST_F(HardwareTest, UnderMpsInExclusiveModeJobsShareTheGpuAndTheDaemonIsNoClient) {
  Start({{.mode = ComputeMode::kExclusiveProcess, .mps = true}}, {.backing = BackingPolicy::kIpc});
  Program first = Job();
  first.Do({"plain 64"});
  Job().Do({"plain 64"});
  EXPECT_FALSE(cuda().IsMpsClient(daemon_->pid(), 0));
  EXPECT_TRUE(cuda().IsMpsClient(first.Pid(), 0));
  EXPECT_TRUE(Mentions(daemon_->CliOutput({"doctor"}), {"through MPS", "All is well."}));
}

TEST_F(HardwareTest, EachMigInstanceIsServedAndSampledUnderItsOwnUuid) {
  Start({{.mig = true}, {.mig = true}},
        {.config = absl::StrCat("[[device]]\nid = '", MigUuid(1), "'\nbudget = '2G'\n"),
         .backing = BackingPolicy::kAuto});
  EXPECT_EQ(observer_->Device(0).device().uuid(), MigUuid(0));
  EXPECT_EQ(observer_->Device(1).device().uuid(), MigUuid(1));
  EXPECT_EQ(Bytes(observer_->Device(1).device().budget_bytes()), GiB(2));

  Program job = Job({{"CUDA_VISIBLE_DEVICES", MigUuid(1)}});
  job.Do({"plain 64"});
  EXPECT_GE(Bytes(observer_->Device(1).held_bytes()), MiB(64));
  RawClient outside(*daemon_);
  ASSERT_EQ(outside.Do("take", GiB(1).count()), "ok");
  EXPECT_TRUE(UnmanagedBecomes(GiB(1)));
  EXPECT_EQ(Calls(kRetain), 0U) << "NVML knows an instance only by its own prefix";
  EXPECT_TRUE(Mentions(daemon_->CliOutput({"doctor"}),
                       {"is a MIG instance", "ok    device 0", "ok    device 1", "All is well."}));
}

TEST_F(HardwareTest, WhatWasStoredForAnInstanceUnderTheOtherPrefixStillApplies) {
  Start({{}}, {.config = "[[device]]\nid = '" + FakeCuda::Uuid(0) + "'\nbudget = '2G'\n"});
  ASSERT_TRUE(observer_->Try("Reserve", absl::StrCat("size_bytes: ", GiB(1).count())).ok());
  daemon_->Stop();
  cuda().SetHardware(0, {.mig = true});
  daemon_->Restart();

  const v1::DeviceStatus device = RawClient(*daemon_).Device();
  EXPECT_EQ(device.device().uuid(), MigUuid(0));
  EXPECT_EQ(Bytes(device.device().budget_bytes()), GiB(2));
  EXPECT_EQ(Bytes(device.held_bytes()), GiB(1));
}

TEST_F(HardwareTest, DoctorNamesEachDeviceThatTheDaemonDoesNotServe) {
  Start({{}, {}, {.mig = true}, {.mig = true}}, {.environment = {{"CUDA_VISIBLE_DEVICES", "0,2"}}});
  const RunResult result =
      daemon_->Cli({"doctor"}, {.environment = {{"CUDA_VISIBLE_DEVICES", "2"}}});
  EXPECT_EQ(result.exit_code, 0) << result;
  EXPECT_TRUE(
      Mentions(result.out,
               {"WARN  gpus", absl::StrCat("not serve ", FakeCuda::Uuid(1), ", ", MigUuid(3), "\n"),
                "without CUDA_VISIBLE_DEVICES", "driver 570"}));
}

TEST_F(HardwareTest, ALostGpuComesWithTheStepsOfAResetAndIsBackAfterThem) {
  Start({{}});
  cuda().LoseDevice(0);
  ASSERT_TRUE(Eventually([&] { return !observer_->Device().unhealthy().empty(); }));
  const std::vector<std::string> steps = {"systemctl stop membroker.socket membroker",
                                          "nvidia-smi -r -i " + FakeCuda::Uuid(0),
                                          "systemctl start membroker.socket membroker"};
  EXPECT_TRUE(Mentions(observer_->Allocate(MiB(2)).refusal().message(), steps));
  EXPECT_TRUE(Mentions(daemon_->Cli({"doctor"}).out, steps));

  ASSERT_EQ(daemon_->Stop(), 0);
  cuda().ClearFaults();
  daemon_->Restart();
  EXPECT_TRUE(RawClient(*daemon_, "default").Allocate(MiB(2)).has_grant());
}

// A daemon in a mount namespace of its own, where the test replaces some of the system's files.
class HostFilesTest : public testing::Test {
 protected:
  void SetUp() override {
    if (RunProgram({"unshare", "--mount", "true"}).exit_code != 0) {
      GTEST_SKIP() << "This test needs the right to create a mount namespace.";
    }
  }

  // `prefix` is the start of a shell command, which the daemon's command line completes.
  Child Start(const std::string& prefix) {
    return Child({"unshare", "--mount", "sh", "-c", prefix + R"( "$@")", "sh", DaemonProgram(),
                  "--socket", socket_},
                 {.environment = cuda_.environment()});
  }
  std::string Doctor() {
    return RunProgram({CliProgram(), "doctor", "--socket", socket_},
                      {.environment = cuda_.environment()})
        .out;
  }

  FakeCuda cuda_{{GiB(16)}};
  TempDir folder_;
  const std::string socket_ = folder_.Path("broker.sock");
};

TEST_F(HostFilesTest, AnIntegratedGpuHasTheHostsAvailableMemoryLessAReserve) {
  cuda_.SetHardware(0, {.integrated = true, .page_cache = GiB(15)});
  const std::string meminfo = folder_.Write(
      "meminfo", "MemTotal: 16777216 kB\nMemFree: 1048576 kB\nMemAvailable:   12582912 kB\n");
  const Child daemon = Start("mount --bind " + meminfo + " /proc/meminfo && exec");
  ASSERT_TRUE(Eventually([&] { return DaemonAnswers(socket_); })) << daemon.err();

  RawClient client(socket_);
  const v1::DeviceStatus device = client.Device();
  EXPECT_EQ(Bytes(device.device().budget_bytes()), GiB(14));
  EXPECT_EQ(Bytes(device.free_bytes()), GiB(11));
  EXPECT_TRUE(Mentions(Doctor(), {"uses the host's memory", "All is well."}));
  EXPECT_EQ(cuda_.Calls(daemon.pid(), kRetain), 0U);
}

TEST_F(HostFilesTest, PageCacheOnAGpusNumaNodeIsFreeMemory) {
  cuda_.SetHardware(0, {.numa_node = 1, .page_cache = GiB(12)});
  std::filesystem::create_directories(folder_.Path("system/node/node1"));
  folder_.Write("system/node/node1/meminfo",
                "Node 1 Active(file):    4194304 kB\nNode 1 Inactive(file):  7340032 kB\n"
                "Node 1 Shmem:  1048576 kB\n");
  const Child daemon =
      Start("mount --bind " + folder_.Path("system") + " /sys/devices/system && exec");
  ASSERT_TRUE(Eventually([&] { return DaemonAnswers(socket_); })) << daemon.err();

  EXPECT_EQ(Bytes(RawClient(socket_).Device().unmanaged_bytes()), GiB(1));
  EXPECT_TRUE(Mentions(Doctor(), {"is NUMA node 1"}));
}

TEST_F(HostFilesTest, ADaemonThatIsBarredFromADeviceFileNamesIt) {
  Child daemon = Start(
      "mount -t tmpfs none /dev && touch /dev/null /dev/dxg && chmod 0 /dev/dxg && "
      "MEMBROKER_FAKE_CUDA_FAIL=cuInit:1:100 exec setpriv --bounding-set=-all --inh-caps=-all");
  EXPECT_EQ(daemon.Wait(), 1);
  EXPECT_TRUE(Mentions(daemon.err(), {"may not open /dev/dxg", "SupplementaryGroups="}));
}

}  // namespace
}  // namespace mb::test
