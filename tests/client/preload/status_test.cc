// What people are shown of programs under `membroker run`.

#include "absl/strings/str_join.h"
#include "tests/client/preload/fixture.h"

namespace mb::test {
namespace {

// The lines of `text` that contain `part`, with single spaces between their words.
Arguments LinesWith(const std::string& text, const std::string& part) {
  Arguments lines;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (!absl::StrContains(line, part)) continue;
    lines.push_back(absl::StrJoin(absl::StrSplit(line, ' ', absl::SkipEmpty()), " "));
  }
  return lines;
}

TEST_F(PreloadTest, StatusTellsMemoryInUseFromIdleCacheInOneRow) {
  for (const std::string kind : {"torch", "cupy"}) {
    Program program = Framework("--name trainer", kind);
    program.Do({"keep 256", "cache 1024"});
    ASSERT_TRUE(Settles(MiB(1280)));
    std::string status;
    const std::string figures = absl::StrCat(program.Pid(), " 256M 1G ");
    EXPECT_TRUE(Eventually([&] {
      const Arguments rows = LinesWith(status = daemon_.CliOutput({"status"}), "trainer");
      return rows.size() == 1 && absl::StrContains(rows[0], figures) &&
             absl::StrContains(rows[0], "preload_framework.py");
    })) << status;
    EXPECT_EQ(LinesWith(daemon_.CliOutput({"top"}), "trainer").size(), 1);
    EXPECT_EQ(JsonAt(daemon_.CliOutput({"status", "--json"}), "/devices/0/unused_bytes"),
              "1073741824");
    EXPECT_EQ(program.Ask("cached"), "1024") << "a report empties nothing";
    EXPECT_EQ(program.Finish(), 0);
    ASSERT_TRUE(Settles(Bytes()));
  }
}

TEST_F(PreloadTest, StatusCountsTheIdlePartOfTheDriversPoolsAsCache) {
  Program program = Job("");
  program.Do({"pool 64", "pool 704", "free"});
  ASSERT_TRUE(Settles(MiB(768)));
  EXPECT_TRUE(Eventually([&] {
    return JsonAt(daemon_.CliOutput({"status", "--json"}), "/devices/0/unused_bytes") ==
           std::to_string(MiB(704).count());
  }));
}

TEST_F(PreloadTest, AHolderIsToldOnceThatSomeoneWaitsForItUnlessItIsQuiet) {
  const std::string flags = "--domain tight --no-spill --name ";
  Program loud = Job(flags + "loud");
  loud.Do({"plain 768"});
  Program quiet = Job(flags + "quiet --quiet --device 1");
  quiet.Do({"plain 768"});
  Program second = Job(flags + "second --device 1");
  second.Tell("plain 512");
  ASSERT_TRUE(Eventually([&] { return second.Said("waiting for") == 1; }));
  Program first = Job(flags + "first");
  first.Tell("plain 512");

  ASSERT_TRUE(Eventually([&] { return loud.Said("your first has waited") == 1; }));
  EXPECT_EQ(loud.Said("for 512 MiB on device 0, where this job holds 768 MiB"), 1);
  EXPECT_EQ(LinesWith(daemon_.CliOutput({"status"}), "waits for it)").size(), 2);
  EXPECT_EQ(first.Said("and your loud holds 768 MiB"), 1) << first.child.err();
  // By then `run` has looked again.
  ASSERT_TRUE(Eventually([&] {
    const std::string status = daemon_.CliOutput({"status", "--json"});
    return std::stoi(JsonAt(status, "/devices/0/queue/0/waited_ms").value_or("0")) > 10'000;
  }));
  EXPECT_EQ(loud.Said(""), 1) << loud.child.err();
  EXPECT_EQ(quiet.child.err(), "");
}

TEST_F(PreloadTest, ARefusalSaysEachThingOnce) {
  Program program = Job("--max 1G --quiet");
  EXPECT_EQ(program.Ask("plain 2048"), kOutOfMemory);
  EXPECT_EQ(program.Finish(), 0);
  EXPECT_EQ(program.child.err(),
            "membroker: refused 2 GiB on device 0: it can never fit in the job's 1 GiB max; try "
            "`membroker run --max 2GiB`\n");
}

}  // namespace
}  // namespace mb::test
