// The daemon that `run` starts when there is none, and its exit when idle.

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "common/os/socket_path.h"
#include "tests/client/cli/cli_test.h"

namespace mb::test {
namespace {

// Hides the machine's /run, /tmp and units, but for the folders named after the script.
constexpr const char* kIsolate = R"(set -e
mount -t tmpfs none /run
mkdir /run/tmp
for keep; do
  case $keep in /tmp/*) mkdir -p /run$keep; mount --bind $keep /run$keep;; esac
done
mount --rbind /run/tmp /tmp
mkdir /run/user
if [ -d /etc/systemd ]; then mount -t tmpfs none /etc/systemd; fi
set +e
cd /
eval "$0"
)";

// Scripts run in namespaces of their own, where the default sockets are private, and where every
// daemon ends with the script.
class OwnDaemonTest : public testing::Test {
 protected:
  void SetUp() override {
    const RunResult probe = Isolated("true");
    if (probe.exit_code != 0) GTEST_SKIP() << "needs user and mount namespaces: " << probe;
  }

  // In `script`, $mb is the membroker program.
  RunResult Isolated(const std::string& script) const {
    Environment environment = machine_.environment();
    Arguments arguments =
        Words("unshare --map-root-user --mount --pid --fork --kill-child --mount-proc sh -c");
    arguments.insert(arguments.end(),
                     {kIsolate, script, std::filesystem::canonical(BuildPath("."))});
    for (const auto& [name, value] : environment) {
      if (value && std::filesystem::is_directory(*value)) {
        arguments.push_back(*value);
      }
    }
    environment.insert(
        {{"mb", CliProgram()}, {kSocketVariable, std::nullopt}, {"XDG_RUNTIME_DIR", "/run/user"}});
    return RunProgram(arguments, {.environment = environment}, 3 * kPatience);
  }

  const FakeCuda machine_{{GiB(8), GiB(8)}};
};

TEST_F(OwnDaemonTest, TenRunsAtOnceShareOneDaemon) {
  const RunResult result = Isolated(
      R"(for n in 0 1 2 3 4 5 6 7 8 9; do $mb run -- printenv MEMBROKER_DOMAIN & done; wait)");
  std::vector<std::string> jobs = Lines(result.out);
  std::sort(jobs.begin(), jobs.end());
  EXPECT_EQ(std::unique(jobs.begin(), jobs.end()) - jobs.begin(), 10) << result;
  EXPECT_EQ(Lines(result.err).size(), 1) << result;
  EXPECT_TRUE(Has(result.err, {"started your own daemon on '/tmp/membroker-0/broker.sock'"}));
}

TEST_F(OwnDaemonTest, ItKeepsNothingOfItsCaller) {
  const RunResult result = Isolated(R"(
    CUDA_VISIBLE_DEVICES=1 LD_PRELOAD=libm.so.6 $mb run -- true 7>&1 | cat
    cd /tmp/membroker-0
    pid=$(cat broker.sock.lock)
    echo inherited $(grep -caE 'CUDA_VISIBLE_DEVICES|LD_PRELOAD' /proc/$pid/environ)
    echo session $(cut -d' ' -f6 /proc/$pid/stat) folder $(readlink /proc/$pid/cwd)
    tr '\0' ' ' </proc/$pid/cmdline
    cat membrokerd.log)");
  EXPECT_TRUE(Has(result.out, {"inherited 0\n", "folder /\n", "--exit-when-idle", "serves"}))
      << result;
  EXPECT_FALSE(Has(result.out, {"session 0 "})) << result;
}

TEST_F(OwnDaemonTest, WithoutARuntimeFolderItLivesUnderTmpAndIsReplacedAfterACrash) {
  const RunResult result = Isolated(R"(
    unset XDG_RUNTIME_DIR
    $mb run -- printenv MEMBROKER_SOCKET
    $mb status >/dev/null && stat -c %a /tmp/membroker-0
    pid=$(cat /tmp/membroker-0/broker.sock.lock)
    kill -9 $pid
    while grep -qs '^State:.[^Z]' /proc/$pid/task/*/status; do sleep 0.01; done
    $mb run -- printenv MEMBROKER_DOMAIN)");
  EXPECT_EQ(result.out, "/tmp/membroker-0/broker.sock\n700\ndefault/job-2\n") << result;
}

TEST_F(OwnDaemonTest, ARunStartsAnotherWhenItsDaemonHasGone) {
  const RunResult result = Isolated(R"(
    $mb run --max 8M -- sh -c 'for signal in KILL TERM; do
      pid=$(cat /tmp/membroker-0/broker.sock.lock)
      kill -$signal $pid
      while grep -qs "^State:.[^Z]" /proc/$pid/task/*/status; do sleep 0.01; done
      $mb run -- printenv MEMBROKER_DOMAIN
    done'
    grep -c serves /tmp/membroker-0/membrokerd.log)");
  EXPECT_TRUE(Has(result.out, {"default/job-1/job-2\n", "default/job-1/job-3\n3\n"})) << result;
  EXPECT_TRUE(Has(result.err, {"restarted your own daemon"}));
}

TEST_F(OwnDaemonTest, AFolderThatOthersMayWriteToIsRefused) {
  EXPECT_TRUE(Failed(
      Isolated("unset XDG_RUNTIME_DIR; mkdir -m 777 /tmp/membroker-0; $mb run -- echo started"), 4,
      {"'/tmp/membroker-0'"}));
}

TEST_F(OwnDaemonTest, OneThatCannotStartIsExit4WithItsCause) {
  EXPECT_TRUE(Failed(Isolated("MEMBROKER_FAKE_CUDA_FAIL=cuInit:1:100 $mb run -- echo started"), 4,
                     {"did not start", "cuInit", "membrokerd.log"}));
}

TEST_F(OwnDaemonTest, NoneIsStartedIfASocketIsNamedOrTheSystemsDaemonAnswers) {
  const RunResult result = Isolated(R"(
    $mb run --socket /run/none.sock -- true; echo $?
    MEMBROKER_SOCKET=/run/none.sock $mb run -- true; echo $?
    ${mb}d --backend host &
    until $mb status >/dev/null 2>&1; do sleep 0.01; done
    $mb run -- printenv MEMBROKER_SOCKET
    ls /run/user /tmp | grep membroker-0)");
  EXPECT_EQ(result.out, "4\n4\n/run/membroker/broker.sock\n") << result;
}

// The daemon starts with the start lock held, as under `run`.
class IdleExitTest : public testing::Test {
 protected:
  IdleExitTest() {
    flock(lock_.get(), LOCK_EX);
    daemon_.emplace(
        Arguments{DaemonProgram(), "--backend=host", "--socket", socket_, "--exit-when-idle=20ms"});
    EXPECT_TRUE(Eventually([&] { return DaemonAnswers(socket_); }));
  }
  bool StaysUp() { return !daemon_->Wait(std::chrono::milliseconds(300)); }

  const TempDir folder_;
  const std::string socket_ = folder_.Path("broker.sock");
  UniqueFd lock_ = OpenStartLock(socket_).value();
  std::optional<Child> daemon_;
};

TEST_F(IdleExitTest, ItWaitsForAnArrivingClientAndThenForItsEnd) {
  EXPECT_TRUE(StaysUp());
  Child hold({CliProgram(), "hold", "--socket", socket_, "--domain=default", "--size=2M"});
  ASSERT_TRUE(Holds(hold));
  lock_.Reset();
  EXPECT_TRUE(StaysUp());
  EXPECT_TRUE(Releases(hold));
  EXPECT_EQ(daemon_->Wait(), 0);
  EXPECT_TRUE(Has(daemon_->err(), {"without a client"}));
  EXPECT_NE(access(socket_.c_str(), F_OK), 0);
}

TEST_F(IdleExitTest, TheTimeMustBeAboveZero) {
  for (const char* time : {"0", "soon"}) {
    EXPECT_TRUE(Failed(RunProgram({DaemonProgram(), "--socket", socket_, "--exit-when-idle", time}),
                       2, {"--exit-when-idle", time}));
  }
}

}  // namespace
}  // namespace mb::test
