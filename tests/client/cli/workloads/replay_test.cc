// `replay`.

#include <fcntl.h>

#include <array>
#include <cstdlib>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/client/cli/cli_test.h"

namespace mb::test {
namespace {

// Two streams, a free on the other one, and two blocks left live. 300 MiB are live at the peak.
constexpr const char* kTrace =
    "op,id,bytes,stream\n"
    "alloc,1,104857600,0\n"
    "alloc,2,209715200,7\n"
    "free,1,104857600,7\n"
    "alloc,3,0,0\n"
    "alloc,4,1000,7\n"
    "free,3,0,0\n";
constexpr const char* kEndless = " --repeat 1000000000000";

uint64_t Number(const std::string& json, const std::string& field) {
  return std::stoull(JsonAt(json, "/" + field).value());
}

class ReplayTest : public CliTest {
 protected:
  using CliTest::CliTest;

  std::string Replay(const std::string& text = kTrace) const {
    return "replay " + daemon_.folder().Write("trace.csv", text);
  }
  bool Charged() const {
    return Eventually([&] { return !daemon_.Held("default").zero(); });
  }
  bool Discharged() const {
    return Eventually([&] { return daemon_.Held("default").zero(); });
  }
};

TEST_F(ReplayTest, NamesTheColumnsThatItIgnores) {
  EXPECT_TRUE(Has(Try(Replay("op,id,bytes,queue,note\nalloc,1,1,7,x\n")).err,
                  {"ignoring the columns 'queue', 'note'", "all rows are on one stream"}));
  EXPECT_EQ(Try(Replay("Thread,Time,Action,Pointer,Size,Stream\n1,0,allocate,0x1,1,0\n")).err, "");
}

TEST_F(ReplayTest, RecordingItselfLeavesItsInputAlone) {
  const std::string path = daemon_.folder().Write("trace.csv", kTrace);
  daemon_.Cli({"replay", path}, {.environment = {{"MEMBROKER_TRACE", path}}});
  EXPECT_EQ(ReadFile(path), kTrace);
  EXPECT_TRUE(Has(ReadFile(path + ".2"), {"alloc,2,209715200,1"}));
}

TEST_F(ReplayTest, ReportsTheTraceAndWhatTheDaemonCharged) {
  const std::string json = Do(Replay() + " --json");
  EXPECT_EQ(Values(json, "", "allocations streams repeats peak_live_bytes"), "4 2 1 314572800");
  EXPECT_GT(std::stod(JsonAt(json, "/ns_per_pair").value()), 0);

  Bytes held;
  Bytes peak;
  for (const EventRecord& event : daemon_.Activity()) {
    if (event.kind == "grant") peak = std::max(peak, held += event.bytes.value());
    if (event.kind == "free") held -= event.bytes.value();
  }
  EXPECT_GE(peak, MiB(300));
  EXPECT_EQ(Number(json, "peak_held_bytes"), peak.count());
  EXPECT_GE(Number(json, "rpcs"), 2U);
  EXPECT_TRUE(Discharged());
  EXPECT_TRUE(Has(Do(Replay()), {"4 allocations on 2 streams", "300 MiB",
                                 "ns for each allocation and its free"}));
}

TEST_F(ReplayTest, RepeatsFreeWhatIsLeftAndNeedNoRpcOnceWarm) {
  Do("domain set small --max 512M");
  const std::string json = Do(Replay("op,id,bytes\nalloc,1,314572800\nalloc,2,512\n") +
                              " --domain small --repeat 10 --json");
  EXPECT_EQ(Values(json, "", "allocations repeats rpcs"), "2 10 0");
}

TEST_F(ReplayTest, ReadsRmmsLogAndAnEmptyTrace) {
  const std::string log =
      "Thread,Time,Action,Pointer,Size,Stream\r\n1,0,allocate,0xa00,4096,0\r\n"
      "1,0,allocate failure,(nil),9,0\r\n1,0,free,0xa00,4096,0\r\n1,0,allocate,0xa00,8192,0\r\n";
  EXPECT_EQ(Values(Do(Replay(log) + " --json"), "", "allocations peak_live_bytes"), "2 8192");
  EXPECT_EQ(Values(Do(Replay("op,id,bytes\n") + " --json" + kEndless), "",
                   "allocations peak_held_bytes rpcs"),
            "0 0 0");
}

TEST_F(ReplayTest, BadInputExitsWithTwoAndTakesNothing) {
  EXPECT_TRUE(Failed(Try(Replay(absl::StrCat(kTrace, "free,9,1,0\n"))), 2, {"line 8", "'9'"}));
  EXPECT_TRUE(Failed(Try("replay /no/such.csv"), 2, {"'/no/such.csv'"}));
  EXPECT_TRUE(Failed(Try("replay"), 2, {"TRACE"}));
  EXPECT_TRUE(Failed(Try(Replay() + " --repeat 0"), 2, {"--repeat '0'"}));
  EXPECT_TRUE(Failed(Try(Replay() + " --domain nobody"), 2, {"'nobody'"}));
  EXPECT_TRUE(Failed(Try(Replay() + " --device 3"), 2, {"3"}));
  std::string crowded = "op,id,bytes,stream\n";
  for (int i = 0; i < 1025; ++i) absl::StrAppend(&crowded, "alloc,", i, ",1,", i, "\n");
  EXPECT_TRUE(Failed(Try(Replay(crowded)), 2, {"1025 streams"}));
  for (const EventRecord& event : daemon_.Activity()) EXPECT_NE(event.kind, "grant");
}

TEST_F(ReplayTest, ARefusalExitsWithThreeAndNamesTheLine) {
  Do("domain set small --max 256M");
  EXPECT_TRUE(Failed(Try(Replay() + " --domain small"), 3, {"line 3", "small"}));
  EXPECT_TRUE(Failed(Try(Replay("op,id,bytes\nalloc,1,9223372036854775808\n")), 3, {"line 2"}));
}

TEST_F(ReplayTest, WithoutADaemonItExitsWithFour) {
  daemon_.Stop();
  EXPECT_TRUE(Failed(Try(Replay()), 4));
}

TEST_F(ReplayTest, AnInterruptEndsItAndItsCharges) {
  Child replay = Start(Replay() + kEndless);
  ASSERT_TRUE(Charged());
  replay.Signal(SIGINT);
  EXPECT_EQ(replay.Wait(), 1);
  EXPECT_EQ(replay.out(), "");
  EXPECT_EQ(replay.err(), "membroker: interrupted\n");
  EXPECT_TRUE(Discharged());
}

TEST_F(ReplayTest, OnlyATerminalGetsAProgressBar) {
  const UniqueFd terminal(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC));
  ASSERT_TRUE(terminal && unlockpt(terminal.get()) == 0);
  const std::string command = Replay() + kEndless;
  const Child piped = Start(command);
  ASSERT_TRUE(Charged());
  const Child watched = daemon_.Spawn(
      {"sh", "-c",
       absl::StrCat("exec ", CliProgram(), " ", command, " 2>", ptsname(terminal.get()))},
      {.environment = {{"TERM", "xterm"}}});
  std::string shown;
  EXPECT_TRUE(Eventually([&] {
    std::array<char, 256> text{};
    shown.append(text.data(), std::max<ssize_t>(read(terminal.get(), text.data(), text.size()), 0));
    return static_cast<bool>(Has(shown, {"replaying [", "0%", "s left"}));
  })) << shown;
  EXPECT_EQ(piped.err(), "");
}

class ReplayOnStandInTest : public ReplayTest {
 protected:
  ReplayOnStandInTest() : ReplayTest({.backend = TestBackend::kFakeCuda}) {}
};

TEST_F(ReplayOnStandInTest, MakesADriverStreamForEachOfTheTraces) {
  Child replay = Start(Replay() + " --repeat 3 --json");
  ASSERT_EQ(replay.Wait(), 0) << replay.err();
  EXPECT_GE(Number(replay.out(), "peak_held_bytes"), MiB(300).count());
  EXPECT_EQ(daemon_.fake_cuda().Calls(replay.pid(), "cuStreamCreate"), 2U);
  EXPECT_TRUE(Discharged());
}

}  // namespace
}  // namespace mb::test
