// Starting, refusing to start, running short of descriptors, and stopping.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"
#include "tests/integration/expect.h"
#include "tests/integration/raw_client.h"

namespace mb::test {
namespace {

using absl::StatusCode;
using absl::StrCat;

// The NVIDIA driver, if the machine has one, finds no GPU under this.
const Environment kNoGpu = {{"CUDA_VISIBLE_DEVICES", ""}};

std::set<std::string> Files(const std::string& folder) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    names.insert(entry.path().filename());
  }
  return names;
}

testing::AssertionResult Exits(const RunResult& result, int code,
                               const std::vector<std::string>& parts) {
  if (result.exit_code != code) return testing::AssertionFailure() << result;
  return Mentions(code == 0 ? result.out : result.err, parts);
}

class Startup : public testing::Test {
 protected:
  static Arguments HostDaemon(const std::string& socket) {
    return {DaemonProgram(), "--backend", "host", "--socket", socket};
  }
  static bool Answers(const std::string& socket) {
    return Eventually([&] { return ConnectUnix(socket, SOCK_STREAM).ok(); });
  }
  RunResult RunDaemon(Arguments arguments, const Environment& environment = kNoGpu) const {
    arguments.insert(arguments.begin(), {DaemonProgram(), "--socket", socket_});
    return RunProgram(arguments, {.environment = environment});
  }

  TempDir folder_;
  std::string socket_ = folder_.Path("broker.sock");
};

TEST_F(Startup, ASecondDaemonNamesTheFirstAndASuccessorStartsAfterSigkill) {
  TestDaemon daemon;
  const std::string pid = StrCat(daemon.pid());
  EXPECT_EQ(ReadFile(daemon.socket() + ".lock"), pid + "\n");
  EXPECT_TRUE(Exits(RunProgram(HostDaemon(daemon.socket())), 1, {"pid " + pid, daemon.socket()}));
  EXPECT_TRUE(Exits(RunProgram(HostDaemon(daemon.folder().Path("other.sock"))), 1,
                    {"failures-0.ring", "a folder of its own"}));
  RawClient(daemon, "default").HoldMapped(MiB(2));

  daemon.Stop(SIGKILL);
  daemon.Restart();
  RawClient(daemon, "default").HoldMapped(MiB(2));
}

TEST_F(Startup, NeitherALiveSocketNorAnotherKindOfFileIsReplaced) {
  const UniqueFd listener = ListenUnix(socket_, SOCK_STREAM).value();
  EXPECT_TRUE(Exits(RunProgram(HostDaemon(socket_)), 1, {"another program", socket_}));
  EXPECT_TRUE(ConnectUnix(socket_, SOCK_STREAM).ok());

  for (const std::string suffix : {"", ".fd"}) {
    const std::string file = folder_.Write("notes" + suffix, "keep me");
    EXPECT_TRUE(Exits(RunProgram(HostDaemon(folder_.Path("notes"))), 2, {file, "not a socket"}));
    EXPECT_EQ(ReadFile(file), "keep me");
    std::filesystem::remove(file);
  }
  EXPECT_EQ(Files(folder_.path()), std::set<std::string>{"broker.sock"});
}

TEST_F(Startup, ASocketPathMayHave107BytesButNoMore) {
  const std::string longest = folder_.Path(std::string(106 - folder_.path().size(), 's'));
  EXPECT_TRUE(Exits(RunProgram(HostDaemon(longest + "s")), 2, {"108 bytes", "107"}));

  const Child daemon(HostDaemon(longest));
  ASSERT_TRUE(Answers(longest)) << daemon.err();
  RawClient client(longest);
  client.Attach("");
  EXPECT_EQ(client.Do("contents", client.HoldMapped(MiB(2))), "zeros");
}

TEST_F(Startup, AMissingFolderIsNamedAndNotCreated) {
  EXPECT_TRUE(Exits(RunProgram(HostDaemon(folder_.Path("typo/broker.sock"))), 2,
                    {folder_.Path("typo"), "does not exist"}));
  EXPECT_TRUE(Files(folder_.path()).empty());
}

TEST_F(Startup, AFolderWithoutPermissionIsNamed) {
  ChildOptions options;
  if (geteuid() == 0) {
    MB_SKIP_UNLESS_ROOT();
    options.uid = kAnn;
  }
  ASSERT_EQ(chmod(folder_.path().c_str(), 0555), 0);
  EXPECT_TRUE(
      Exits(RunProgram(HostDaemon(socket_), options), 1, {folder_.path(), "Permission denied"}));
}

TEST_F(Startup, WithoutADriverOrAGpuItNeverFallsBackToTheHost) {
  EXPECT_TRUE(Exits(RunDaemon({}), 1, {"NVIDIA driver", "--backend host"}));
  const FakeCuda cuda({GiB(8)});
  Environment environment = cuda.environment();
  environment["MEMBROKER_FAKE_CUDA_FAIL"] = StrCat("cuInit:1:", CUDA_ERROR_NO_DEVICE);
  EXPECT_TRUE(Exits(RunDaemon({}, environment), 1, {"CUDA_ERROR_NO_DEVICE", "--backend host"}));
  EXPECT_TRUE(Files(folder_.path()).empty());
}

TEST_F(Startup, AGpuWithNoRoomForTheDaemonsContextIsNamed) {
  const FakeCuda cuda({MiB(256)}, /*context=*/MiB(523));
  EXPECT_TRUE(Exits(RunDaemon({"--backing", "ipc"}, cuda.environment()), 1,
                    {FakeCuda::Uuid(0), "OUT_OF_MEMORY"}));
}

TEST_F(Startup, TooFewDescriptorsToStartAreNamed) {
  Arguments line = HostDaemon(socket_);
  line.insert(line.begin(), {"sh", "-c", "ulimit -n 12; exec \"$@\"", "sh"});
  EXPECT_TRUE(Exits(RunProgram(line), 1, {"only 12", "ulimit -n"}));
}

TEST_F(Startup, RaisesItsDescriptorLimitToTheHardOne) {
  Arguments line = HostDaemon(socket_);
  line.insert(line.begin(), {"sh", "-c", "ulimit -n 256; ulimit -Sn 12; exec \"$@\"", "sh"});
  const Child daemon(line);
  ASSERT_TRUE(Answers(socket_)) << daemon.err();
  rlimit limit{};
  ASSERT_EQ(prlimit(daemon.pid(), RLIMIT_NOFILE, nullptr, &limit), 0);
  EXPECT_EQ(limit.rlim_cur, 256U);
}

TEST_F(Startup, NoFileTakesThePlaceOfAClosedLog) {
  Arguments line = HostDaemon(socket_);
  line.insert(line.begin(), {"sh", "-c", "exec \"$@\" 2>&-", "sh"});
  const Child daemon(line);
  ASSERT_TRUE(Answers(socket_));
  EXPECT_EQ(RawClient(socket_).Held(), Bytes());
  EXPECT_EQ(ReadFile(socket_ + ".lock"), StrCat(daemon.pid(), "\n"));
}

TEST_F(Startup, ALogThatNobodyReadsStopsNeitherServiceNorShutdown) {
  const std::string fifo = folder_.Path("log");
  ASSERT_EQ(mkfifo(fifo.c_str(), 0600), 0);
  const UniqueFd log(open(fifo.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  const int capacity = fcntl(log.get(), F_SETPIPE_SZ, 2 * getpagesize());
  ASSERT_GT(capacity, 0);
  Arguments line = HostDaemon(socket_);
  line.insert(line.begin(), {"sh", "-c", R"(exec "$@" 2>"$0")", fifo});
  Child daemon(line);
  ASSERT_TRUE(Answers(socket_));

  // protobuf complains of each request whose text is not UTF-8, in over 100 bytes.
  RawClient client(socket_);
  const auto fill_log = [&] {
    for (int i = 0; i < capacity / 50; ++i) {
      const RawClient::Call call = client.StartBytes("/membroker.v1.Broker/Attach", "\n\1\xff");
      ASSERT_TRUE(FailsWith(client.NextBytes(call).status(), StatusCode::kInvalidArgument));
    }
  };
  const auto read_log = [&] {
    std::string text(capacity, '\0');
    text.resize(std::max<ssize_t>(read(log.get(), text.data(), text.size()), 0));
    return text;
  };
  ASSERT_NO_FATAL_FAILURE(fill_log());
  EXPECT_TRUE(Mentions(read_log(), {"warning: protobuf: "}));
  ASSERT_TRUE(client.Try("SetDomain", "name: 'a'").ok());
  EXPECT_TRUE(Mentions(read_log(), {"entries dropped", "set domain 'a'"}));

  ASSERT_NO_FATAL_FAILURE(fill_log());
  daemon.Signal(SIGTERM);
  EXPECT_EQ(daemon.Wait(), 0);
}

TEST_F(Startup, TheAdminGroupMayReadTheRingsWhateverTheUmask) {
  const std::string file = folder_.Write("a.toml", StrCat("[daemon]\nadmin_group = ", getegid()));
  Arguments line = HostDaemon(socket_);
  line.insert(line.begin(), {"sh", "-c", R"(umask 077; exec "$@" --config "$0")", file});
  const Child daemon(line);
  ASSERT_TRUE(Answers(socket_)) << daemon.err();
  EXPECT_EQ(std::filesystem::status(folder_.Path("failures-0.ring")).permissions(),
            std::filesystem::perms{0640});
}

TEST_F(Startup, CreatesTheFolderOfTheUsersOwnSocket) {
  MB_SKIP_UNLESS_ROOT();
  if (std::filesystem::exists("/run/membroker"))
    GTEST_SKIP() << "This machine has a daemon's folder.";
  ASSERT_EQ(chown(folder_.path().c_str(), kAnn, kAnn), 0);
  const Child daemon(
      {DaemonProgram(), "--backend", "host"},
      {.environment = {{kSocketVariable, std::nullopt}, {"XDG_RUNTIME_DIR", folder_.path()}},
       .uid = kAnn});
  const std::string socket = folder_.Path("membroker/broker.sock");
  ASSERT_TRUE(Answers(socket)) << daemon.err();

  // Such a daemon cannot end the processes of other users, and says so.
  RawClient client(socket);
  EXPECT_EQ(Bytes(client.Attach("").devices().at(0).total_bytes()), GiB(8));
  EXPECT_TRUE(FailsWith(client.Try("Evict", StrCat("subject { pid: ", client.pid(), " }")),
                        StatusCode::kPermissionDenied, {"cannot signal"}));
}

TEST_F(Startup, APeerOutsideTheDaemonsPidNamespaceIsToldWhyItCannotAttach) {
  const Arguments unshare = {"unshare", "--pid", "--kill-child"};
  if (RunProgram({"unshare", "--pid", "--kill-child", "true"}).exit_code != 0) {
    GTEST_SKIP() << "This test needs the right to create a PID namespace.";
  }
  Arguments line = HostDaemon(socket_);
  line.insert(line.begin(), unshare.begin(), unshare.end());
  const Child daemon(line);
  ASSERT_TRUE(Answers(socket_)) << daemon.err();
  RawClient client(socket_);
  EXPECT_TRUE(FailsWith(client.Try("Attach"), StatusCode::kFailedPrecondition, {"PID namespace"}));
  EXPECT_EQ(client.Held(), Bytes());
}

TEST_F(Startup, BadUsageNamesTheValueAndTouchesNothing) {
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{"--bogus"}, "--bogus"},
      {{"--backend", "rocm"}, "'rocm': this must be one of cuda, host"},
      {{"--backing", "uvm"}, "vmm"},
      {{"--metrics", "localhost"}, "'localhost': this must be HOST:PORT"},
      {{"--host-devices", "8G"}, "add --backend host"},
      {{"--backend", "host", "--host-devices", "8G,"}, "'' is not a size"},
      {{"--backend", "host", "--host-devices", "1,5G"}, "'1' is no size for a device"},
      {{"--backend", "host", "--host-devices", "50%"}, "'50%' is no size for a device"},
      {{"--backend", "host", "--host-devices", "unlimited"}, "'unlimited' is no size"},
      {{"--config", folder_.Path("none.toml")}, "none.toml': No such file"},
      {{"--config", folder_.path()}, "Is a directory"},
      {{"--config", "/dev/zero"}, "larger than 1 MiB"},
  };
  for (const auto& [arguments, text] : cases) EXPECT_TRUE(Exits(RunDaemon(arguments), 2, {text}));
  EXPECT_TRUE(Exits(RunDaemon({"--help"}), 0, {"--host-devices", "Examples:"}));
  EXPECT_TRUE(Exits(RunDaemon({"--version"}), 0, {"membrokerd " MEMBROKER_VERSION}));
  EXPECT_TRUE(Files(folder_.path()).empty());
}

TEST_F(Startup, ABadConfigurationStopsTheStartBeforeAnyFileIsMade) {
  const std::string file = folder_.Write("a.toml", "[[domain]]\nname = 'a'\nmin = '9G'\n");
  EXPECT_TRUE(Exits(RunDaemon({"--backend", "host", "--config", file}), 2,
                    {file + ":3: min = \"9G\"", "8 GiB"}));
  EXPECT_EQ(Files(folder_.path()), std::set<std::string>{"a.toml"});
}

TEST_F(Startup, CheckTouchesNothingAndSaysWhatItCouldNotCheck) {
  const std::string file = folder_.Write("a.toml", "[[domain]]\nname = 'a'\nmin = '9G'\n");
  const Arguments check = {"--check", "--config", file};
  EXPECT_TRUE(Exits(RunDaemon(check), 0, {"is valid", "not checked", "NVIDIA driver"}));
  EXPECT_TRUE(Exits(RunDaemon(check, FakeCuda({GiB(8)}).environment()), 2, {file + ":3"}));
  // This GPU has no room for a context, and the check needs none.
  const RunResult roomy = RunDaemon(check, FakeCuda({GiB(16)}, GiB(17)).environment());
  EXPECT_EQ(roomy.out, "'" + file + "' is valid, with 1 domain\n") << roomy;
  EXPECT_EQ(Files(folder_.path()), std::set<std::string>{"a.toml"});

  const TestDaemon running;
  Arguments beside = HostDaemon(running.socket());
  beside.emplace_back("--check");
  EXPECT_TRUE(Exits(RunProgram(beside), 0, {"is valid"}));
  EXPECT_EQ(RawClient(running).Held(), Bytes());
}

TEST(Descriptors, ADaemonThatRunsOutSaysSoAndRecovers) {
  const TestDaemon daemon;
  RawClient holder(daemon, "default");
  const rlimit limit{64, 64};
  ASSERT_EQ(prlimit(daemon.pid(), RLIMIT_NOFILE, &limit, nullptr), 0);
  absl::Status status;
  uint64_t request = 0;
  while (status.ok())
    status = holder.Try("Allocate", StrCat("size_bytes: 1 request_id: ", ++request));
  EXPECT_TRUE(FailsWith(status, StatusCode::kInternal, {"no descriptors are left"}));
  EXPECT_TRUE(FailsWith(RawClient(daemon).Try("Attach"), StatusCode::kOutOfRange,
                        {"no descriptors are left"}));
  EXPECT_TRUE(Mentions(daemon.Log(), {"cannot take new clients"}));

  std::vector<UniqueFd> crowd(20);
  for (UniqueFd& socket : crowd) socket = ConnectUnix(daemon.socket(), SOCK_STREAM).value();
  EXPECT_EQ(holder.Held(), MiB(2) * (request - 1));
  crowd.clear();
  while (--request > 0) ASSERT_TRUE(holder.Try("Free", StrCat("undo_request_id: ", request)).ok());
  EXPECT_TRUE(Eventually([&] { return RawClient(daemon).Try("Attach").ok(); }));
}

TEST(Versions, TheDaemonServesAClientThatSharesAProtocolAndTellsAnyOtherWhy) {
  const TestDaemon daemon;
  RawClient client(daemon);
  EXPECT_EQ(client.Attach("").protocols().oldest(), 2);
  EXPECT_EQ(client.Attach("protocols { oldest: 2 newest: 9 }").protocols().newest(), 2);
  EXPECT_TRUE(FailsWith(client.Try("Attach", "protocols { oldest: 8 newest: 9 }"),
                        StatusCode::kFailedPrecondition,
                        {"versions 8 to 9", "speaks version 2;", "update and restart membrokerd"}));
}

TEST(Shutdown, EveryWaiterAndFollowerIsTold) {
  TestDaemon daemon;
  RawClient holder(daemon, "default");
  const uint64_t data = holder.HoldMapped(MiB(2), 'h');
  holder.Hold(GiB(7));
  RawClient others(daemon, "default");
  std::vector<RawClient::Call> calls(10);
  for (RawClient::Call& call : calls) call = others.StartAllocate(GiB(2), kLongWait);
  ASSERT_TRUE(Eventually([&] { return holder.Device().waiters_size() == 10; }));
  for (const auto& [method, request] : std::map<std::string, std::string>{
           {"ReadEvents", "follow: true"}, {"WatchFailures", ""}, {"Listen", ""}}) {
    calls.push_back(others.Start(method, request));
    ASSERT_TRUE(others.NextBytes(calls.back()).ok());
  }
  // Neither a stopped client nor a silent connection may hold the daemon up.
  ASSERT_TRUE(holder.NextBytes(holder.Start("Listen")).ok());
  holder.process().Signal(SIGSTOP);
  const UniqueFd silent = ConnectUnix(daemon.socket(), SOCK_STREAM).value();

  EXPECT_EQ(daemon.Stop(SIGTERM, std::chrono::seconds(2)), 0) << daemon.Log();
  for (const RawClient::Call call : calls) {
    EXPECT_TRUE(
        FailsWith(others.NextBytes(call).status(), StatusCode::kUnavailable, {"shutting down"}));
  }
  holder.process().Signal(SIGCONT);
  EXPECT_EQ(holder.Do("contents", data), "h");
  EXPECT_EQ(
      Files(daemon.folder().path()),
      (std::set<std::string>{"activity-0.ring", "broker.sock.journal", "broker.sock.journal.spare",
                             "broker.sock.lock", "failures-0.ring"}));
}

TEST(Shutdown, SigintStopsItAndSighupDoesNot) {
  TestDaemon daemon;
  daemon.Signal(SIGHUP);
  ASSERT_TRUE(Eventually([&] {
    return Mentions(daemon.Log(), {"not reloaded", "without --config"});
  }));
  EXPECT_EQ(RawClient(daemon).Held(), Bytes());
  EXPECT_EQ(daemon.Stop(SIGINT), 0);
}

}  // namespace
}  // namespace mb::test
