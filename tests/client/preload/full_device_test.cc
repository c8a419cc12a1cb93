// Contexts and other memory that is not charged, on a machine where a context takes room.

#include "tests/client/preload/fixture.h"

namespace mb::test {
namespace {

// Above the daemon's estimate, which is the least that it counts for a context.
constexpr Bytes kContext = MiB(704);

class FullDeviceTest : public PreloadTest {
 protected:
  FullDeviceTest()
      : PreloadTest({.backend = TestBackend::kFakeCuda,
                     .devices = {GiB(8)},
                     .context = kContext,
                     .backing = BackingPolicy::kVmm}) {}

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
  Program program = Job("--max 1G");
  program.Do({"plain 1024"});
  const std::string context = std::to_string(kContext.count());
  // The domains are `default` and the job.
  EXPECT_TRUE(Eventually([&] { return Status("domains/1/unmanaged_bytes") == context; }));
  EXPECT_EQ(Status("domains/0/unmanaged_bytes"), context);
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.Said("LD_PRELOAD"), 0) << program.child.err();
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
