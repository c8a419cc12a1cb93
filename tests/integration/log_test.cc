// The daemon's log: levels, journald's form, floods, and readers that stall.

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/integration/expect.h"
#include "tests/integration/raw_client.h"

namespace mb::test {
namespace {

std::vector<std::string> EntriesOf(const std::string& log) {
  return absl::StrSplit(log, '\n', absl::SkipEmpty());
}

// The entries that have `part`, with those that the log says it dropped.
uint64_t Accounted(const std::string& log, const std::string& part) {
  uint64_t count = 0;
  for (const std::string& entry : EntriesOf(log.substr(0, log.rfind('\n') + 1))) {
    if (const size_t at = entry.find("log entries dropped"); at != std::string::npos) {
      count += std::stoull(entry.substr(entry.find(": ", at) + 2));
    } else if (absl::StrContains(entry, part)) {
      ++count;
    }
  }
  return count;
}

// protobuf complains of each request whose text is not UTF-8.
void CauseWarning(RawClient& client) {
  client.NextBytes(client.StartBytes("/membroker.v1.Broker/Attach", "\n\1\xff")).IgnoreError();
}

// Each makes one entry.
void ChangeDomain(RawClient& client, int times) {
  for (int i = 0; i < times; ++i) {
    ASSERT_TRUE(
        client.Try("SetDomain", absl::StrCat("name: 'a' settings { priority: ", i, " }")).ok());
  }
}

// A daemon whose stderr is a socket, as under systemd.
class JournalLog : public testing::Test {
 protected:
  JournalLog() {
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data());
    reader_ = UniqueFd(ends[0]);
    writer_ = UniqueFd(ends[1]);
    fcntl(reader_.get(), F_SETFD, FD_CLOEXEC);
    struct stat file {};
    fstat(writer_.get(), &file);
    stream_ = absl::StrCat(file.st_dev, ":", file.st_ino);
  }

  Child Start(const std::string& stream, const Arguments& more = {}) {
    Arguments line = {"bash",
                      "-c",
                      absl::StrCat("exec \"$@\" 2>&", writer_.get()),
                      "bash",
                      DaemonProgram(),
                      "--backend",
                      "host",
                      "--socket",
                      socket_};
    line.insert(line.end(), more.begin(), more.end());
    return Child(line, {.environment = {{"JOURNAL_STREAM", stream}}});
  }
  const std::string& Read() {
    std::array<char, 4096> bytes{};
    ssize_t size = 0;
    while ((size = recv(reader_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT)) > 0) {
      log_.append(bytes.data(), size);
    }
    return log_;
  }
  bool Shows(const std::string& part) {
    return Eventually([&] { return absl::StrContains(Read(), part); });
  }

  TempDir folder_;
  std::string socket_ = folder_.Path("broker.sock");
  UniqueFd reader_;
  UniqueFd writer_;
  std::string stream_;
  std::string log_;
};

TEST_F(JournalLog, EachEntryIsOneLineWithItsLevelAndNoTime) {
  Child daemon = Start(stream_, {"--log-level", "debug"});
  ASSERT_TRUE(Shows("<6>membrokerd " MEMBROKER_VERSION)) << log_;
  RawClient client(socket_);
  client.Attach("");
  client.Hold(MiB(2));
  CauseWarning(client);
  daemon.Signal(SIGTERM);
  ASSERT_EQ(daemon.Wait(), 0);
  EXPECT_EQ(Start(stream_, {"--backing", "a\nb"}).Wait(), 2);

  EXPECT_TRUE(Mentions(
      Read(), {"\n<7>device 0: grant", "\n<4>protobuf: ", "\n<3>membrokerd: --backing 'a\\x0ab'"}));
  for (const std::string& entry : EntriesOf(log_)) {
    EXPECT_TRUE(entry[0] == '<' && entry[2] == '>' && std::isalpha(entry[3]) != 0) << entry;
  }
}

TEST_F(JournalLog, AVariableInheritedFromAnotherStreamChangesNothing) {
  const Child daemon = Start(stream_ + "0");
  ASSERT_TRUE(Shows(" info: membrokerd ")) << log_;
  for (const std::string& entry : EntriesOf(log_)) EXPECT_TRUE(entry.starts_with("20")) << entry;
}

TEST_F(JournalLog, AJournalThatStallsDelaysNothingAndLearnsWhatItMissed) {
  const int least = 1;
  ASSERT_EQ(setsockopt(writer_.get(), SOL_SOCKET, SO_SNDBUF, &least, sizeof least), 0);
  const Child daemon = Start(stream_);
  ASSERT_TRUE(Shows(" serves "));
  RawClient client(socket_);
  ChangeDomain(client, 100);
  EXPECT_TRUE(Shows("<4>log entries dropped while nobody read them: "));
  EXPECT_EQ(Accounted(log_, "set domain"), 100U) << log_;
}

TEST(Logging, AFloodIsCutShortAndCountedAndHidesNothingElse) {
  TestDaemon daemon;
  RawClient client(daemon);
  constexpr int kFlood = 600;
  for (int i = 0; i < kFlood; ++i) CauseWarning(client);
  ChangeDomain(client, 1);
  EXPECT_TRUE(Eventually([&] { return Accounted(daemon.Log(), "protobuf: ") == kFlood; }));
  EXPECT_TRUE(Mentions(daemon.Log(), {"warning: log entries dropped in a flood: ", "set domain"}));
  EXPECT_LT(EntriesOf(daemon.Log()).size(), size_t{kFlood});
}

TEST(Logging, AReloadChangesTheLevel) {
  const TestDaemon daemon({.config = "[daemon]\nlog_level = 'error'\n"});
  RawClient(daemon).Held();
  EXPECT_EQ(daemon.Log(), "");
  daemon.folder().Write("membroker.toml", "[daemon]\nlog_level = 'info'\n");
  daemon.Signal(SIGHUP);
  EXPECT_TRUE(Eventually([&] { return Mentions(daemon.Log(), {" info: "}); }));
}

TEST(Logging, TheLevelComesFromTheFlagElseTheFile) {
  const auto log_of = [](const Arguments& arguments) {
    TestDaemon daemon({.config = "[daemon]\nlog_level = 'warning'\n", .arguments = arguments});
    RawClient client(daemon, "default");
    client.Allocate(GiB(9));
    CauseWarning(client);
    EXPECT_EQ(daemon.Stop(), 0);
    return daemon.Log();
  };
  EXPECT_EQ(log_of({"--log-level", "error"}), "");
  const std::string warnings = log_of({});
  EXPECT_TRUE(Mentions(warnings, {" warning: "}));
  EXPECT_FALSE(Mentions(warnings, {" info: "}));
  EXPECT_FALSE(Mentions(log_of({"--log-level", "info"}), {" debug: "}));
  EXPECT_TRUE(Mentions(log_of({"--log-level", "DEBUG"}),
                       {" info: ", " debug: device 0: failure", "9 GiB", "never_fits"}));
  const RunResult bad = RunProgram({DaemonProgram(), "--check", "--log-level", "loud"});
  EXPECT_EQ(bad.exit_code, 2);
  EXPECT_TRUE(Mentions(bad.err, {"'loud'", "error, warning, info, debug"}));
}

}  // namespace
}  // namespace mb::test
