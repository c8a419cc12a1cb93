// `membroker doctor`, with each fault that it knows.

#include <sys/stat.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/os/socket_path.h"
#include "tests/client/cli/cli_test.h"
#include "tests/client/library/relay.h"

namespace mb::test {
namespace {

// It exited with `code`, and printed `finding` with a fix. The two lines have all of `parts`.
testing::AssertionResult Finds(const RunResult& result, int code, const std::string& finding,
                               const Parts& parts) {
  const std::vector<std::string> lines = Lines(result.out);
  for (size_t i = 0; result.exit_code == code && i + 1 < lines.size(); ++i) {
    if (lines[i].starts_with(finding + " ") && Has(lines[i + 1], {"  fix: "})) {
      return Has(lines[i] + lines[i + 1], parts);
    }
  }
  return testing::AssertionFailure() << result;
}

class DoctorTest : public CliTest {
 protected:
  static constexpr uid_t kStranger = 61001;

  DoctorTest()
      : CliTest({.backend = TestBackend::kFakeCuda,
                 .devices = {GiB(8), GiB(4)},
                 .config = "[[domain]]\nname = 'private'\nusers = ['0']\n"}) {}

  RunResult With(const Environment& environment, const std::string& flags = "") const {
    return daemon_.Cli(Words("doctor " + flags), {.environment = environment});
  }
  RunResult WithFault(const std::string& function, int result, const std::string& flags = "") {
    return With({{"MEMBROKER_FAKE_CUDA_FAIL", absl::StrCat(function, ":1:", result)}}, flags);
  }
};

TEST_F(DoctorTest, AHealthyNodePassesEveryCheckWithARealAllocationOnEachDevice) {
  const RunResult result = Try("doctor");
  EXPECT_EQ(result.exit_code, 0) << result;
  EXPECT_EQ(result.err, "");
  for (const std::string check : {"socket", "permissions", "versions", "namespaces", "preload",
                                  "driver", "nvml", "device 0", "device 1"}) {
    EXPECT_TRUE(Has(result.out, {"ok    " + check}));
  }
  EXPECT_TRUE(Has(result.out, {"2 GPUs, with CUDA 13.0", FakeCuda::Uuid(1), "All is well."}));
  for (const size_t device : {0, 1}) {
    EXPECT_TRUE(Eventually([&] { return daemon_.Device(device).held.zero(); }));
    EXPECT_EQ(daemon_.Device(device).cached, Bytes());
  }
  std::vector<uint32_t> granted_on;
  for (const EventRecord& event : daemon_.Activity()) {
    if (event.kind == "grant") granted_on.push_back(event.device);
  }
  EXPECT_EQ(granted_on, (std::vector<uint32_t>{0, 1}));
  EXPECT_FALSE(Has(Do("doctor --device 1"), {"device 0"}));
}

TEST(DoctorOnHost, NeedsNoDriver) {
  EXPECT_TRUE(Has(TestDaemon().CliOutput({"doctor"}),
                  {"skip  driver", "skip  nvml", "ok    device 0", "All is well."}));
}

TEST_F(DoctorTest, EachWayOfHavingNoDaemonHasItsFixAndTheDriverIsStillChecked) {
  const RunResult missing = Try("doctor --socket " + daemon_.folder().Path("none.sock"));
  EXPECT_TRUE(Finds(missing, 4, "FAIL  socket", {"none.sock", "start membrokerd"}));
  EXPECT_TRUE(Has(missing.out, {"ok    driver", "ok    nvml", "skip  allocation"}));
  EXPECT_EQ(missing.err, "membroker: 1 check failed\n");
  EXPECT_TRUE(Finds(Try("doctor --socket " + daemon_.folder().Write("notes", "")), 4,
                    "FAIL  socket", {"not a socket"}));
  EXPECT_TRUE(Finds(Try("doctor --socket " + daemon_.folder().Path(std::string(108, 'x'))), 1,
                    "FAIL  socket", {"107", "shorter"}));
  daemon_.Signal(SIGSTOP);
  EXPECT_TRUE(Finds(Try("doctor"), 4, "FAIL  socket", {"kill -CONT"}));
  daemon_.Stop(SIGKILL);
  EXPECT_TRUE(Finds(Try("doctor"), 4, "FAIL  socket", {"has died", "journalctl"}));
}

TEST_F(DoctorTest, ASocketWithoutItsFolderIsNamed) {
  const std::string alone = daemon_.folder().Path("alone.sock");
  std::filesystem::create_symlink(daemon_.socket(), alone);
  EXPECT_TRUE(
      Finds(Try("doctor --socket " + alone), 1, "FAIL  socket", {"alone.sock.fd", "whole folder"}));
}

TEST_F(DoctorTest, AUserWhoIsBarredFromTheDomainOrTheSocketIsToldWhomToAsk) {
  if (!CanRunAs(kStranger)) GTEST_SKIP() << "This test needs root, to run as another user.";
  EXPECT_TRUE(Finds(daemon_.Cli(Words("doctor --domain private"), {.uid = kStranger}), 1,
                    "FAIL  permissions", {"'private'", "ask an operator"}));
  ASSERT_EQ(chmod(daemon_.folder().path().c_str(), 0700), 0);
  EXPECT_TRUE(Finds(daemon_.Cli({"doctor"}, {.uid = kStranger}), 1, "FAIL  socket",
                    {"Permission denied", "uid 61001"}));
}

TEST_F(DoctorTest, AnUnknownDomainIsNamed) {
  EXPECT_TRUE(Finds(Try("doctor --domain nonesuch"), 1, "FAIL  permissions",
                    {"'nonesuch'", "domain list"}));
}

TEST_F(DoctorTest, ADaemonOfAnotherVersionIsAWarning) {
  Relay relay(daemon_);
  std::string other = MEMBROKER_VERSION;
  other.front() = '9';
  relay.Rewrite(MEMBROKER_VERSION, other);
  const RunResult result = Try("doctor --device 0 --socket " + relay.socket());
  EXPECT_TRUE(Has(result.out, {"WARN  versions", "membrokerd " + other, "install one release"}));
}

TEST_F(DoctorTest, ADaemonThatSharesNoProtocolIsAFailure) {
  Relay relay(daemon_);
  relay.Rewrite("\x08\x02\x10\x02", "\x08\x08\x10\x09");  // Protocols 2 to 2 become 8 to 9.
  EXPECT_TRUE(Finds(Try("doctor --socket " + relay.socket()), 1, "FAIL  versions",
                    {"versions 8 to 9", "install one release"}));
}

TEST_F(DoctorTest, EachSideOfAPidNamespaceIsExplained) {
  const auto unshared = [](const Arguments& command) {
    Arguments line = {"unshare", "--pid", "--kill-child", "--mount-proc"};
    line.insert(line.end(), command.begin(), command.end());
    return line;
  };
  if (RunProgram(unshared({"true"})).exit_code != 0) {
    GTEST_SKIP() << "This test needs the right to create a PID namespace.";
  }
  const RunResult inside =
      RunProgram(unshared({CliProgram(), "doctor"}), {.environment = daemon_.environment()});
  EXPECT_TRUE(Has(inside.out, {"ok    namespaces", "pid 1 here"})) << inside;

  const TempDir folder;
  const std::string socket = folder.Path("broker.sock");
  const Child daemon(unshared({DaemonProgram(), "--backend", "host", "--socket", socket}));
  ASSERT_TRUE(Eventually([&] { return DaemonAnswers(socket); })) << daemon.err();
  EXPECT_TRUE(Finds(Try("doctor --socket " + socket), 1, "FAIL  namespaces",
                    {"PID namespace", "--pid=host"}));
}

TEST_F(DoctorTest, EachFaultOfTheDriverHasItsFix) {
  const std::vector<std::pair<int, std::string>> cases = {
      {CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "reboot"},
      {CUDA_ERROR_STUB_LIBRARY, "LD_LIBRARY_PATH"},
      {CUDA_ERROR_SYSTEM_NOT_READY, "fabricmanager"},
      {CUDA_ERROR_UNKNOWN, "/dev/nvidia"}};
  for (const auto& [result, fix] : cases) {
    EXPECT_TRUE(Finds(WithFault("cuInit", result), 1, "FAIL  driver", {"cuInit", fix}));
  }
  EXPECT_TRUE(Finds(With({{"CUDA_VISIBLE_DEVICES", ""}}), 1, "FAIL  driver", {"unset it"}));
}

TEST_F(DoctorTest, LibrariesThatAreBrokenOrTooOldAreNamed) {
  const TempDir folder;
  folder.Write("libcuda.so.1", "broken");
  folder.Write("libnvidia-ml.so.1", "broken");
  const RunResult broken = With({{"LD_LIBRARY_PATH", folder.path()}});
  EXPECT_TRUE(Finds(broken, 1, "FAIL  driver", {"cannot be loaded", "install the NVIDIA driver"}));
  EXPECT_TRUE(Finds(broken, 1, "WARN  nvml", {"NVIDIA_DRIVER_CAPABILITIES"}));

  // Any other library lacks the driver's functions.
  std::filesystem::copy_file(BuildPath("tests/fake_cuda/libnvidia-ml.so.1"),
                             folder.Path("libcuda.so.1"),
                             std::filesystem::copy_options::overwrite_existing);
  EXPECT_TRUE(Finds(With({{"LD_LIBRARY_PATH", folder.path()}}), 1, "FAIL  driver", {"CUDA 12.0"}));
}

TEST_F(DoctorTest, NvmlThatFailsIsOnlyAWarning) {
  const RunResult mismatched = WithFault("nvmlInit", 18);
  EXPECT_TRUE(Finds(mismatched, 0, "WARN  nvml", {"reboot"}));
  EXPECT_TRUE(Has(mismatched.out, {"It works, with 1 warning."}));
  EXPECT_TRUE(Finds(WithFault("nvmlInit", 999), 0, "WARN  nvml", {"nvidia-smi"}));
}

TEST_F(DoctorTest, ADriverThatHangsIsAFailureRatherThanAHang) {
  const RunResult result = WithFault("cuInit", -1, "--timeout 3s");
  EXPECT_TRUE(Finds(result, 1, "FAIL  driver", {"no answer within 3", "dmesg"}));
}

TEST_F(DoctorTest, ALostDeviceFailsAndTheOtherIsStillTried) {
  daemon_.fake_cuda().LoseDevice(0);
  ASSERT_TRUE(Eventually([&] { return Has(Do("status"), {"UNHEALTHY"}); }));
  for (const char* visible : {"0,1", "1"}) {
    const RunResult result = With({{"CUDA_VISIBLE_DEVICES", visible}});
    EXPECT_TRUE(Finds(result, 1, "FAIL  device 0", {"it is lost", "dmesg"}));
    EXPECT_TRUE(Has(result.out, {"ok    device 1"}));
  }
}

TEST_F(DoctorTest, AnAllocationThatIsRefusedOrFaultsIsNamed) {
  Do("domain set small --max 1M --devices 0");
  EXPECT_TRUE(Finds(Try("doctor --domain small"), 3, "FAIL  device 0", {"membroker why"}));
  EXPECT_TRUE(Finds(With({{"CUDA_VISIBLE_DEVICES", "1"}}, "--domain small"), 1, "FAIL  allocation",
                    {"CUDA_VISIBLE_DEVICES"}));
  EXPECT_TRUE(Finds(WithFault("cuLaunchKernel", CUDA_ERROR_LAUNCH_FAILED), 1, "FAIL  device 0",
                    {"CUDA_ERROR_LAUNCH_FAILED"}));
}

TEST_F(DoctorTest, AMissingShimIsAWarning) {
  const TempDir folder;
  std::filesystem::create_directory(folder.Path("bin"));
  std::filesystem::copy_file(CliProgram(), folder.Path("bin/membroker"));
  Environment environment = daemon_.environment();
  environment["LD_LIBRARY_PATH"]->append(":" + BuildPath("lib"));
  EXPECT_TRUE(Finds(RunProgram({folder.Path("bin/membroker"), "doctor"}, {environment}), 0,
                    "WARN  preload", {"libmembroker_preload.so"}));
}

TEST_F(DoctorTest, BadValuesAreBadUsage) {
  EXPECT_TRUE(Failed(Try("doctor --timeout 0"), 2, {"--timeout '0'"}));
  EXPECT_TRUE(Failed(Try("doctor --device=-1"), 2, {"--device '-1'"}));
  EXPECT_EQ(Try("doctor --device 7").exit_code, 2);
}

}  // namespace
}  // namespace mb::test
