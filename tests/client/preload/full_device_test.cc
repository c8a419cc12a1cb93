// Contexts and other memory that is not charged, on a machine where a context takes room.

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/cuda/context_size.h"
#include "common/os/processes.h"
#include "tests/client/preload/fixture.h"

namespace mb::test {
namespace {

// Above the daemon's estimate, which is the least that it counts for a context.
constexpr Bytes kContext = MiB(704);

class FullDeviceTest : public PreloadTest {
 protected:
  explicit FullDeviceTest(BackingPolicy backing = BackingPolicy::kVmm, Bytes context = kContext)
      : PreloadTest({.backend = TestBackend::kFakeCuda,
                     .devices = {GiB(8)},
                     .context = context,
                     .backing = backing}) {}

  // Leaves less than a context free, as a stand-in for PyTorch that has `use`d it all.
  Program Fill(const std::string& use, const std::string& flags = "--no-spill") const {
    Program holder = Framework(flags);
    holder.Do({use + " 7400"});
    EXPECT_TRUE(Settles(MiB(7400)));
    return holder;
  }

  std::optional<std::string> Status(const std::string& pointer) const {
    return JsonAt(daemon_.CliOutput({"status", "--json"}), "/devices/0/" + pointer);
  }
};

TEST_F(FullDeviceTest, AContextGetsTheRoomOfAnIdleCacheWhateverItsJobsCap) {
  for (const char* route : {"link", "dlsym", "lookup_v2"}) {
    Program holder = Fill("cache");
    Program newcomer = Start("--max 64M", {TestProgram("preload_program"), route});
    newcomer.Do({"use 0", "plain 64"});
    EXPECT_EQ(holder.Ask("cached"), "0");
    EXPECT_EQ(holder.Finish() + newcomer.Finish(), 0);
    EXPECT_TRUE(Settles(Bytes()));
  }
}

TEST_F(FullDeviceTest, AContextGetsTheRoomOfAnIdleJob) {
  Program holder = Fill("keep", "");
  Job("").Do({"plain 512"});
  EXPECT_EQ(holder.Finish(), 0);
  EXPECT_EQ(holder.Said("spilled to the host"), 1) << holder.child.err();
}

TEST_F(FullDeviceTest, AContextGetsMoreRoomIfItIsLargerThanTheDaemonExpects) {
  Program holder = Job("");
  const Program bystander = Job("");
  holder.Do({"plain 6100"});  // That leaves 684 MiB.
  ASSERT_TRUE(Settles(MiB(6100)));
  ASSERT_TRUE(Eventually([&] { return daemon_.Device().unmanaged == kContext * 2; }));
  Job("--wait 20s").Do({"plain 2"});
  EXPECT_EQ(holder.Finish(), 0);
}

TEST_F(FullDeviceTest, AContextWaitsForLiveMemoryAndSaysSo) {
  Program holder = Fill("keep");
  Program newcomer = Start("", {TestProgram("preload_program")});
  newcomer.Tell("use 0");
  ASSERT_TRUE(Eventually([&] { return newcomer.Said("waiting for a CUDA context") == 1; }))
      << newcomer.child.err();
  EXPECT_EQ(newcomer.Said("outside the broker"), 0) << newcomer.child.err();
  EXPECT_EQ(holder.Finish(), 0);
  EXPECT_EQ(newcomer.Answer(), kDone);
  newcomer.Do({"plain 4096"});
}

TEST_F(FullDeviceTest, AContextThatOutlastsTheWaitFailsWithItsCause) {
  Program holder = Fill("keep");
  Program newcomer = Start("--wait 100ms", {TestProgram("preload_program")});
  EXPECT_EQ(newcomer.Ask("use 0"), kOutOfMemory);
  EXPECT_EQ(newcomer.Finish(), 0);
  EXPECT_EQ(newcomer.Said("refused a context on device 0"), 1) << newcomer.child.err();
}

TEST_F(FullDeviceTest, AContextIsShownAsItsJobsButLeavesItsCapAlone) {
  if (!InFirstPidNamespace()) GTEST_SKIP() << "this needs the driver's list of processes";
  Program program = Job("--max 1G");
  program.Do({"plain 1024"});
  const std::string context = std::to_string(kContext.count());
  // The domains are `default` and the job.
  EXPECT_TRUE(Eventually([&] { return Status("domains/1/unmanaged_bytes") == context; }));
  EXPECT_EQ(Status("domains/0/unmanaged_bytes"), context);
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.Said("LD_PRELOAD"), 0) << program.child.err();
}

// With contexts of the size that the daemon expects, every sample is exact.
class DriverMarginTest : public FullDeviceTest {
 protected:
  DriverMarginTest() : FullDeviceTest(BackingPolicy::kVmm, kContextSize) {}

  // With these sizes, spilling just what the newcomer lacks would leave nothing free.
  int64_t GrantsForANewcomerIfTheDriverKeeps(Bytes kept_back) const {
    daemon_.fake_cuda().SetHardware(0, {.kept_back = kept_back});
    Program holder = Job("--wait 20s");
    Program newcomer = Job("--wait 20s");
    EXPECT_TRUE(Eventually([&] { return daemon_.Device().unmanaged == kContextSize * 2; }));
    holder.Do({"plain 4096"});
    newcomer.Do({"plain 4096"});
    const int64_t grants = std::ranges::count(daemon_.Activity(), "grant", &EventRecord::kind);
    holder.Do({"plain 2"});
    EXPECT_EQ(holder.Finish() + newcomer.Finish(), 0);
    return grants - 1;
  }
};

TEST_F(DriverMarginTest, NoGrantCountsOnTheLastOfTheFreeMemory) {
  if (!InFirstPidNamespace()) GTEST_SKIP() << "this needs the driver's list of processes";
  EXPECT_EQ(GrantsForANewcomerIfTheDriverKeeps(MiB(2)), 1);
}

TEST_F(DriverMarginTest, MoreIsSpilledIfTheDriverRefusesMuchOfItsFreeMemory) {
  EXPECT_EQ(GrantsForANewcomerIfTheDriverKeeps(MiB(300)), 2);
}

// These commands use the library. With `auto`, a plain buffer also needs the daemon's context.
class LibraryContextTest : public FullDeviceTest {
 protected:
  LibraryContextTest() : FullDeviceTest(BackingPolicy::kAuto, kContextSize) {}

  bool NothingIsUnmanaged() const { return Status("unmanaged_bytes") == "0"; }
  Bytes Capacity() const { return Bytes(std::stoull(Status("capacity_bytes").value())); }
  int IdleMs() const { return std::stoi(Status("clients/0/idle_ms").value_or("0")); }

  // Guarantees `min` to the domain `serving`, and starts a job that takes all the other room.
  Program FillBesideGuarantee(Bytes min, const std::string& flags) {
    daemon_.CliOutput({"domain", "set", "serving", "--min", absl::StrCat(min.count())});
    Program holder = Job(flags);
    // The contexts are the job's, the domain's and the daemon's.
    const Bytes capacity = GiB(8) - MiB(32) - kContextSize * 3;
    EXPECT_TRUE(Eventually(
        [&] { return daemon_.Device().unmanaged == kContextSize && Capacity() == capacity; }));
    holder.Do({absl::StrCat("plain ", (capacity - min).count() >> 20)});
    return holder;
  }

  TempDir folder_;
  const std::string file_ = folder_.Write("trace.csv", "op,id,bytes,stream\nalloc,1,4096,0\n");
};

TEST_F(LibraryContextTest, GetsTheRoomOfAnIdleJob) {
  for (const Arguments& command :
       std::vector<Arguments>{{"buffer", "put", "table", file_},
                              {"buffer", "get", "table", "-"},
                              {"replay", file_},
                              {"doctor"},
                              {"hold", "--domain", "default", "--size", "2M", "--for", "1ms"}}) {
    ASSERT_TRUE(Eventually([&] { return NothingIsUnmanaged(); }));
    Program holder = Framework("");
    holder.Do({"keep 7400"});
    const int until = IdleMs() + 1000;
    ASSERT_TRUE(Eventually([&] { return IdleMs() >= until; }));
    const RunResult result = daemon_.Cli(command);
    EXPECT_EQ(result.exit_code, 0) << command[0] << ": " << result.out << result.err;
    EXPECT_EQ(holder.Finish(), 0);
    EXPECT_EQ(holder.Said("spilled to the host"), 1) << holder.child.err();
  }
}

TEST_F(LibraryContextTest, WaitsForLiveMemoryOnlyAsLongAsItsRequestMay) {
  Program holder = Fill("keep");
  const RunResult refused = daemon_.Cli({"buffer", "put", "table", file_});
  EXPECT_EQ(refused.exit_code, 3);
  EXPECT_TRUE(absl::StrContains(refused.err, "a CUDA context of about")) << refused.err;

  Child patient = daemon_.SpawnCli({"buffer", "put", "table", file_, "--wait", "1m"});
  ASSERT_TRUE(Eventually([&] { return Status("queue/0/pid") == std::to_string(patient.pid()); }))
      << patient.err();
  EXPECT_EQ(holder.Finish(), 0);
  EXPECT_EQ(patient.Wait(), 0) << patient.err();
}

TEST_F(LibraryContextTest, TheDaemonsOwnDoesNotComeOutOfAGuarantee) {
  Program holder = FillBesideGuarantee(MiB(64), "--no-spill");
  daemon_.CliOutput({"hold", "--domain", "serving", "--size", "64M", "--for", "1ms"});
  for (const EventRecord& record : daemon_.Activity()) {
    EXPECT_FALSE(record.kind == "wait" && record.domain == "serving");
  }
  EXPECT_EQ(holder.Finish(), 0);
}

TEST_F(LibraryContextTest, TheGuaranteeOfAJobUnderRunKeepsNoRoomForTheDaemonsOwn) {
  Program holder = Job("--min 2G");
  holder.Do({"plain 2"});
  Program other = Job("");
  ASSERT_TRUE(Eventually([&] { return daemon_.Device().unmanaged == kContextSize * 2; }));
  EXPECT_TRUE(Eventually([&] { return Capacity() > GiB(8) - kContextSize * 3; }));
  EXPECT_EQ(holder.Finish() + other.Finish(), 0);
}

TEST_F(LibraryContextTest, ANewJobsContextWaitsRatherThanTakeTheRoomOfAGuarantee) {
  Program holder = FillBesideGuarantee(GiB(2), "--no-spill");
  Program newcomer = Start("", {TestProgram("preload_program")});
  newcomer.Tell("use 0");
  ASSERT_TRUE(Eventually([&] { return newcomer.Said("waiting for a CUDA context") == 1; }))
      << newcomer.child.err();
  Job("--domain serving --wait 0").Do({"plain 2048"});
  EXPECT_EQ(holder.Finish(), 0);
  EXPECT_EQ(newcomer.Answer(), kDone);
}

TEST_F(LibraryContextTest, ANewJobsContextGetsRoomBesideAGuaranteeBySpilling) {
  Program holder = FillBesideGuarantee(GiB(2), "");
  Program newcomer = Job("");
  EXPECT_NE(Status("spilled_bytes"), "0");
  EXPECT_EQ(newcomer.Finish() + holder.Finish(), 0);
}

TEST_F(LibraryContextTest, TheDaemonsOwnIsNamedAndEndsWithItsLastSegment) {
  daemon_.CliOutput({"doctor"});
  EXPECT_EQ(daemon_.fake_cuda().Calls(daemon_.pid(), "cuDevicePrimaryCtxRetain"), 1U);
  EXPECT_TRUE(Eventually([&] { return NothingIsUnmanaged(); }));

  const Child holder = daemon_.SpawnCli({"hold", "--domain", "default", "--size", "2M"});
  EXPECT_TRUE(Eventually(
      [&] { return absl::StrContains(daemon_.CliOutput({"status"}), "the daemon's context"); }));
}

// With a context of its own the daemon can tell that the driver's pids are those of its namespace.
class BypassTest : public PreloadTest {
 protected:
  BypassTest()
      : PreloadTest({.backend = TestBackend::kFakeCuda,
                     .devices = {GiB(8)},
                     .context = kContext,
                     .backing = BackingPolicy::kIpc}) {}
};

TEST_F(BypassTest, AProcessWithoutTheShimIsShownUnderItsJobAndRunSaysSo) {
  Program program = Start("--max 1G", {"env", "-u", "LD_PRELOAD", TestProgram("preload_program")});
  program.Do({"use 0", "plain 2048"});
  ASSERT_TRUE(Eventually([&] { return program.Said("LD_PRELOAD") == 1; })) << program.child.err();
  const auto status = [&](const char* pointer) {
    return JsonAt(daemon_.CliOutput({"status", "--json"}), std::string("/devices/0/") + pointer);
  };
  EXPECT_TRUE(Eventually(
      [&] { return status("unmanaged/0/bytes") == std::to_string((GiB(2) + kContext).count()); }));
  EXPECT_EQ(status("unmanaged/0/domain"), status("domains/1/name"));
  EXPECT_EQ(status("domains/1/unmanaged_bytes"), status("unmanaged/0/bytes"));
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.Said("LD_PRELOAD"), 1) << program.child.err();
}

}  // namespace
}  // namespace mb::test
