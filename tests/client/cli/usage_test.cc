// What all commands share: help, bad values, exit codes, the socket and the output stream.

#include <map>

#include "tests/client/cli/cli_test.h"

namespace mb::test {
namespace {

using UsageTest = CliTest;

const Parts kDaemonCommands = {"status",
                               "top",
                               "events --trace -",
                               "domain list",
                               "domain set a",
                               "domain rm a",
                               "domain freeze a",
                               "events",
                               "events --follow",
                               "events --bounds",
                               "why",
                               "evict a",
                               "suspend a",
                               "resume a",
                               "buffer put a /dev/null",
                               "buffer get a -",
                               "buffer list",
                               "buffer rm a",
                               "hold --domain default --size 2M"};

TEST_F(UsageTest, EveryCommandHasHelpWithAnExampleOfItself) {
  for (const std::string command :
       {"",          "status",        "domain",      "domain set", "domain list",
        "domain rm", "domain freeze", "domain thaw", "hold",       "events",
        "why",       "evict",         "replay",      "demo",       "run",
        "env",       "buffer",        "buffer put",  "buffer get", "buffer list",
        "buffer rm", "doctor",        "top",         "suspend",    "resume"}) {
    const std::string help = Do(command + " --help");
    EXPECT_TRUE(Has(help, {"Usage: membroker " + command, "Examples:\n  membroker " + command}));
    for (const std::string& line : Lines(help)) EXPECT_LE(line.size(), 100U) << line;
  }
  EXPECT_EQ(Do("--version"), "membroker " MEMBROKER_VERSION "\n");
}

TEST_F(UsageTest, BadUsageNamesTheFaultAndPointsToTheRightHelp) {
  const std::map<std::string, Parts> cases = {
      {"", {"name a command", "`membroker --help`"}},
      {"stats", {"stats", "`membroker --help`"}},
      {"domain", {"name a command", "`membroker domain --help`"}},
      {"domain set", {"NAME", "`membroker domain set --help`"}},
      {"domain set a b", {"b", "`membroker domain set --help`"}},
      {"domain set a --max", {"--max"}},
      {"domain set a --max 1G --max 2G", {"--max", "twice"}},
      {"status --yaml", {"--yaml", "`membroker status --help`"}},
      {"hold --size 1G", {"--domain"}},
      {"hold --domain default", {"--size"}},
      {"events --sequence 1 --follow", {"--sequence", "--follow"}},
      {"events --bounds --since 1", {"--bounds", "--since"}},
      {"evict", {"`membroker evict --help`"}}};
  for (const auto& [command, parts] : cases) EXPECT_TRUE(Failed(Try(command), 2, parts)) << command;
}

TEST_F(UsageTest, ABadValueIsNamedWithTheRemedyAndChangesNothing) {
  Do("domain set a --min 1G --max 2G");
  const std::string before = Do("domain list --json");
  const std::map<std::string, Parts> cases = {
      {"domain set a --priority 5 --max -1", {"--max '-1'", "512MiB"}},
      {"domain set b --max 1,5G", {"--max '1,5G'", "1.5G"}},
      {"domain set a --max 101%", {"--max '101%'", "100%"}},
      {"domain set a --max 18446744073709551616", {"'18446744073709551616'", "16 EiB"}},
      {"domain set a --max 512M", {"1 GiB", "512 MiB"}},
      {"domain set b/c --min 7.5G", {"8.5 GiB", "8 GiB"}},
      {"domain set b --min 9223372036854775808", {"8 EiB"}},
      {"domain set b --min 18446744073709551615", {"min"}},
      {"domain set a --priority 2147483648", {"--priority '2147483648'", "2147483647"}},
      {"domain set a --priority 1.5", {"--priority '1.5'", "whole number"}},
      {"domain set a --kind heap", {"--kind 'heap'", "query or cache"}},
      {"domain set a --pool worst-fit", {"--pool 'worst-fit'", "first-fit"}},
      {"domain set a --max-cached-buffers -1", {"--max-cached-buffers '-1'", "from 0"}},
      {"domain set a --max-size-buckets 1k", {"--max-size-buckets '1k'"}},
      {"domain set a --reclaim-at lots", {"--reclaim-at 'lots'"}},
      {"domain set a --devices 0,,1", {"--devices '0,,1'", "all"}},
      {"domain set a --priority 5 --devices 7", {"7"}},
      {"domain set a//b", {"'a//b'", "letters"}},
      {"domain rm b", {"'b'", "domain list"}},
      {"domain freeze b", {"'b'"}},
      {"hold --domain b --size 2M", {"'b'", "domain list"}},
      {"hold --domain a --size 0", {"--size '0'", "above zero"}},
      {"hold --domain a --size -1G", {"--size '-1G'"}},
      {"hold --domain a --size unlimited", {"--size 'unlimited'"}},
      {"hold --domain a --size 0.01%", {"--size '0.01%'", "2 MiB"}},
      {"hold --domain a --size 2M --wait 5", {"--wait '5'", "30s"}},
      {"hold --domain a --size 2M --for -1s", {"--for '-1s'"}},
      {"hold --domain a --size 2M --device 1", {"--device '1'", "1 device"}},
      {"hold --domain a --size 2M --device -1", {"--device '-1'"}},
      {"hold --domain a --size 2M --device GPU-none", {"--device 'GPU-none'"}},
      {"hold --domain a --size 1G --peak 2M", {"--peak '2 MiB'", "1 GiB"}},
      {"hold --domain a --size 1G --peak 3G", {"3 GiB", "2 GiB"}},
      {"events --ring all", {"--ring 'all'", "failures or activity"}},
      {"events --since -1", {"--since '-1'"}},
      {"events --sequence 0", {"--sequence '0'", "from 1"}},
      {"events --device 7", {"7"}},
      {"events --device 7 --bounds", {"7"}},
      {"why b", {"'b'", "domain list"}},
      {"why 4294967297", {"'4294967297'", "pid"}},
      {"evict 0", {"'0'", "pid"}},
      {"evict -1", {"'-1'", "pid"}},
      {"evict b", {"'b'"}}};
  for (const auto& [command, parts] : cases) EXPECT_TRUE(Failed(Try(command), 2, parts)) << command;
  EXPECT_EQ(Do("domain list --json"), before);
  EXPECT_TRUE(daemon_.Activity().empty());
  EXPECT_TRUE(daemon_.Failures().empty());
}

TEST_F(UsageTest, AnEmptyValueIsNeverTakenForTheDefault) {
  for (Arguments arguments : {Words("status --socket"), Words("domain set a --max"),
                              Words("domain rm"), Words("hold --size 2M --for 0 --domain"),
                              Words("events --device"), Words("why"), Words("evict")}) {
    arguments.emplace_back();
    EXPECT_TRUE(Failed(daemon_.Cli(arguments), 2, {"''"})) << arguments.front();
  }
}

TEST_F(UsageTest, ABadValueStaysText) {
  for (const char* command : {"", "domain set", "domain set a --max", "why", "events --device"}) {
    Arguments arguments = Words(command);
    arguments.emplace_back("x\n\x1b[2J\xff");
    EXPECT_TRUE(Failed(daemon_.Cli(arguments), 2, {R"(x\x0a\x1b[2J\xff)"})) << command;
  }
}

TEST_F(UsageTest, TheSocketFlagWorksInAnyPlaceAndBeatsTheVariable) {
  const ChildOptions elsewhere = {{{"MEMBROKER_SOCKET", daemon_.folder().Path("none.sock")}}};
  const std::string flag = " --socket " + daemon_.socket() + " ";
  EXPECT_TRUE(Failed(daemon_.Cli(Words("domain list"), elsewhere), 4, {"none.sock"}));
  for (const std::string& command :
       {flag + "domain list", "domain" + flag + "list", "domain list" + flag,
        "hold --domain default --size 2M --for 0" + flag}) {
    EXPECT_EQ(daemon_.Cli(Words(command), elsewhere).exit_code, 0) << command;
  }
}

TEST_F(UsageTest, WithoutADaemonEveryCommandExits4AndPointsToItsRings) {
  daemon_.Stop(SIGKILL);
  const std::string hint = "events --file " + daemon_.folder().Path("failures-0.ring");
  for (const std::string& command : kDaemonCommands) {
    EXPECT_TRUE(Failed(Try(command), 4, {daemon_.socket(), "start membrokerd", hint})) << command;
  }
}

TEST_F(UsageTest, ABadSocketPathNamesItsCause) {
  const RunResult missing = Try("status --socket " + daemon_.folder().Path("missing/broker.sock"));
  EXPECT_TRUE(Failed(missing, 4, {"missing/broker.sock", "No such file"}));
  EXPECT_FALSE(Has(missing.err, {"--file"}));
  EXPECT_TRUE(
      Failed(Try("status --socket " + daemon_.folder().Path(std::string(108, 'x'))), 2, {"107"}));
}

TEST_F(UsageTest, AStoppedDaemonEndsEveryCommandAndLaterChangesNothing) {
  daemon_.Signal(SIGSTOP);
  std::vector<Child> commands;
  commands.reserve(kDaemonCommands.size());
  for (const std::string& command : kDaemonCommands) commands.push_back(Start(command));
  for (Child& command : commands) {
    EXPECT_EQ(command.Wait(), 4) << command.err();
    EXPECT_TRUE(Has(command.err(), {daemon_.socket(), "stopped"}));
  }
  daemon_.Signal(SIGCONT);
  EXPECT_EQ(daemon_.Device().domains.size(), 1U);
}

TEST_F(UsageTest, AClosedPipeEndsEvenAQuietFollowerWithoutAWord) {
  Refuse();
  const RunResult result = RunProgram(
      {"bash", "-o", "pipefail", "-c", R"("$0" events --follow --json | head -n 1)", CliProgram()},
      {daemon_.environment()});
  EXPECT_EQ(result.exit_code, 0);
  EXPECT_EQ(result.err, "");
  EXPECT_EQ(ParseEvents(result.out).size(), 1U);
}

TEST_F(UsageTest, OutputThatCannotBeWrittenIsAFailure) {
  for (const char* script : {R"("$0" status > /dev/full)", R"("$0" status >&-)"}) {
    EXPECT_TRUE(Failed(RunProgram({"sh", "-c", script, CliProgram()}, {daemon_.environment()}), 1,
                       {"cannot write to standard output"}))
        << script;
  }
}

TEST_F(UsageTest, AnotherUserMayLookButNotChange) {
  constexpr uid_t kNobody = 65534;
  if (!CanRunAs(kNobody)) GTEST_SKIP() << "only root can run a program as another user";
  const Child hold = Hold("--domain default --size 2M");
  const RunResult status = daemon_.Cli(Words("status"), {.uid = kNobody});
  EXPECT_TRUE(RowWith(status.out, std::to_string(hold.pid())).ends_with(" -")) << status;
  for (const char* command : {"domain set a", "domain freeze default", "evict default"}) {
    EXPECT_TRUE(Failed(daemon_.Cli(Words(command), {.uid = kNobody}), 1, {"admin_group"}));
  }
}

}  // namespace
}  // namespace mb::test
