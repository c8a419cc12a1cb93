// `status` and `domain`.

#include <pwd.h>

#include <filesystem>
#include <stdexcept>

#include "absl/strings/str_replace.h"
#include "membroker/heap.hpp"
#include "tests/client/cli/cli_test.h"

namespace mb::test {
namespace {

class StatusTest : public CliTest {
 protected:
  StatusTest() : CliTest({.devices = {GiB(8), GiB(4)}}) {}

  std::string Json(const std::string& pointer, const std::string& keys) const {
    return Values(Do("status --json"), pointer, keys);
  }
  // Of the first domain by name.
  std::string Settings(const std::string& keys) const {
    return Values(Do("domain list --json"), "/domains/0", keys);
  }
};

TEST_F(StatusTest, JsonHasTheFieldsThatScriptsRelyOn) {
  Do("domain set a --min 1G");
  Do("domain set a/b --max 25% --kind cache");
  const Child hold = Hold("--domain a/b --size 1G --device 1");

  const std::vector<DeviceFigures> devices = daemon_.Status();
  ASSERT_EQ(devices.size(), 2U);
  EXPECT_EQ(devices[0].held, Bytes());
  EXPECT_EQ(devices[0].Domain("a/b").max, GiB(2));
  EXPECT_EQ(devices[1].HeldBy(hold.pid()), GiB(1));
  EXPECT_EQ(Json("/devices/1",
                 "index backend total_bytes budget_bytes held_bytes cached_bytes unmanaged_bytes "
                 "free_bytes waiters"),
            "1 host 4294967296 4294967296 1073741824 0 0 3221225472 0");
  const std::string keys = "name kind min_bytes max_bytes held_bytes cached_bytes";
  EXPECT_EQ(Json("/devices/1/domains/0", keys), "a query 1073741824 null 1073741824 0");
  EXPECT_EQ(Json("/devices/1/domains/1", keys), "a/b cache 0 1073741824 1073741824 0");
  EXPECT_EQ(Json("/devices/1/clients/0", "pid domain user detached segments peak_bytes"),
            std::to_string(hold.pid()) + " a/b " + getpwuid(geteuid())->pw_name + " false 1 null");
}

TEST_F(StatusTest, JsonHasThePoolReport) {
  Do("domain set a --pool first-fit --max-cached-bytes unlimited --max-cached-buffers 7");
  Do("hold --domain a --size 3M --for 0");
  EXPECT_EQ(Json("/devices/0/domains/0/pool",
                 "policy max_cached_bytes max_cached_buffers reclaim_at_bytes cached_bytes misses "
                 "largest_allocation_bytes"),
            "first-fit null 7 null 4194304 1 3145728");
  const DeviceFigures device = daemon_.Device();
  EXPECT_EQ(device.cached, MiB(4));
  EXPECT_EQ(device.held + device.cached + device.unmanaged + device.free, device.total);
}

TEST_F(StatusTest, JsonHasWhatOnlyTheClientKnows) {
  Do("domain set a --kind cache");
  const auto client = membroker::Client::Connect({.socket = daemon_.socket(), .domain = "a"});
  client.OnFailure([](uint64_t) { throw std::runtime_error("broken"); });
  const membroker::Heap heap(client);
  const membroker::Scope scope = heap.OpenScope({.max = 4096, .name = "pages \"hot\""});
  scope.Allocate(1024, nullptr);
  EXPECT_THROW(scope.Allocate(4096, nullptr), membroker::OutOfMemory);

  const std::string report = "/devices/0/clients/0/report";
  ASSERT_TRUE(Eventually([&] { return Json(report, "callback_latched") == "true"; }));
  EXPECT_EQ(Json(report, "callback_generation parked leaked submissions heaps/0/used_bytes"),
            "1 0 0 0 1024");
  EXPECT_EQ(Json(report + "/heaps/0/members/0", "name max_bytes used_bytes refusals"),
            "pages \"hot\" 4096 1024 1");
}

TEST_F(StatusTest, TablesShowTheTreeItsClientsAndItsWaiters) {
  Do("domain set a --max 2G --priority -3");
  Do("domain set a-b");
  Do("domain set a/c --min 512M");
  const Child holder = Hold("--domain a/c --size 1.5G");
  const Child waiter = Wait("--domain a --size 1G");

  const std::string text = Do("status");
  EXPECT_EQ(RowWith(text, "total"), "8 GiB total = 1.5 GiB held + 0 B unmanaged + 6.5 GiB free");
  EXPECT_EQ(RowWith(text, "priority"), "a 1.5 GiB 0 B - 2 GiB 512 MiB priority -3");
  EXPECT_LT(text.find("\n    a/c "), text.find("\n  a-b ")) << text;
  EXPECT_TRUE(
      Has(RowWith(text, std::to_string(holder.pid())), {"a/c ", " 1.5G ", "membroker hold"}));
  EXPECT_TRUE(
      Has(RowWith(text.substr(text.find("WAITING")), "a"),
          {std::to_string(waiter.pid()) + " 1G ", "'s pid " + std::to_string(holder.pid())}));
  for (const std::string& line : Lines(text)) EXPECT_LE(line.size(), 120U) << line;
  EXPECT_EQ(Json("/devices/0", "waiters queue/0/pid queue/0/requested_bytes queue/0/reason"),
            "1 " + std::to_string(waiter.pid()) + " 1073741824 no_room");
}

TEST_F(StatusTest, AJobHasOneRowAndMoreOnlyForSeveralProcessesWithMemory) {
  Do("domain set etl");
  const auto job = membroker::Client::Connect(
      {.socket = daemon_.socket(),
       .domain = "etl",
       .job = membroker::JobOptions{.peak = GiB(1).count(), .name = "pool"}});
  EXPECT_TRUE(Has(RowWith(Do("domain list"), "etl/pool.job-1"), {"active job"}));
  const auto rows = [&] {
    const std::vector<std::string> lines = Lines(Do("status"));
    return std::count_if(lines.begin(), lines.end(), [](const std::string& line) {
      return Has(line, {"pool"}) || Has(line, {"cli_test"});
    });
  };
  const Child first = Hold("--domain etl/pool.job-1 --size 64M");
  EXPECT_EQ(rows(), 1);
  EXPECT_TRUE(
      Has(RowWith(Do("status"), "pool"), {std::to_string(first.pid()) + " 64M ", "peak 1G"}));
  const Child second = Hold("--domain etl/pool.job-1 --size 32M");
  EXPECT_EQ(rows(), 3);
  EXPECT_TRUE(Has(RowWith(Do("status"), "pool"), {" 96M ", "peak 1G, in etl"}));
  EXPECT_TRUE(Has(RowWith(Do("status"), std::to_string(second.pid())), {" 32M "}));
}

TEST_F(StatusTest, TheFreePartOfAHeapIsCache) {
  const auto client = membroker::Client::Connect({.socket = daemon_.socket()});
  const membroker::Heap heap(client);
  const membroker::Scope scope = heap.OpenScope({});
  scope.Allocate(1024, nullptr);
  EXPECT_TRUE(Eventually([&] {
    return Json("/devices/0/clients/0", "unused_bytes") ==
           std::to_string(daemon_.Device().held.count() - 1024);
  }));
}

TEST_F(StatusTest, ALoweredCapShowsItsExcessAndTakesNothingAway) {
  Do("domain set a --max 4G");
  Child hold = Hold("--domain a --size 3G");
  Do("domain set a --max 2G");
  EXPECT_EQ(RowWith(Do("status"), "max"), "a 3 GiB 0 B - 2 GiB 0 B 1 GiB over its max");
  EXPECT_EQ(Json("/devices/0/domains/0", "excess_bytes free_bytes"), "1073741824 0");
  EXPECT_TRUE(Failed(Try("hold --domain a --size 2M"), 3));
  EXPECT_TRUE(Releases(hold));
  Do("hold --domain a --size 2G --for 0");
}

TEST_F(StatusTest, AProcessNameStaysText) {
  const std::string program = daemon_.folder().Path("a\"b\n\x1b[2J\xff");
  std::filesystem::create_symlink(CliProgram(), program);
  Child hold = daemon_.Spawn({program, "hold", "--domain", "default", "--size", "8G"});
  ASSERT_TRUE(Holds(hold));
  const RunResult refused = Try("hold --domain default --size 2M");
  EXPECT_TRUE(Failed(refused, 3));

  const std::string shown = R"(a"b\x0a\x1b[2J\xff)";
  EXPECT_TRUE(Has(Json("/devices/0/clients/0", "command"), {shown}));
  EXPECT_TRUE(Has(RowWith(Do("status"), std::to_string(hold.pid())), {shown}));
  for (const std::string& text : {Do("status"), Do("status --json"), Do("why"), refused.err}) {
    EXPECT_EQ(text.find_first_of("\x1b\xff"), std::string::npos) << text;
    EXPECT_FALSE(Has(text, {"b\n\\x1b"}));
  }
}

TEST_F(StatusTest, DomainSetChangesOnlyWhatIsGiven) {
  const std::string keys =
      "name kind priority min_bytes max_bytes max_percent devices pool max_cached_bytes "
      "max_cached_buffers max_size_buckets reclaim_at_bytes";
  Do("domain set a");
  EXPECT_EQ(Settings(keys), "a query 0 0 null - null best-fit 536870912 128 64 null");
  EXPECT_EQ(RowWith(Do("domain set a --min 1B --max 12.5% --priority -2 --kind cache --devices 1 "
                       "--pool direct --max-cached-bytes 0 --max-cached-buffers 3 "
                       "--max-size-buckets 4 --reclaim-at 1GB"),
                    "a"),
            "a cache 1 B 12.5% -2 direct active 1 anyone");
  EXPECT_EQ(Settings(keys), R"(a cache -2 1 - 12.5 ["1"] direct 0 3 4 1000000000)");
  Do("domain set a --max 9223372036854775808");
  EXPECT_EQ(Settings(keys), R"(a cache -2 1 9223372036854775808 - ["1"] direct 0 3 4 1000000000)");
  Do("domain set a --max unlimited --devices all --reclaim-at unlimited");
  EXPECT_EQ(Settings(keys), "a cache -2 1 null - null direct 0 3 4 null");
}

TEST_F(StatusTest, AWaitThatIsOverIsFoundByTheNameOfItsEndedJob) {
  Child holder = Hold("--domain default --size 8G");
  Child job = daemon_.SpawnCli({"run", "--name", "late", "--", "sh", "-c", "echo up; read end"});
  ASSERT_EQ(job.ReadLine(), "up");
  Child waiter = Wait("--domain default/late.job-1 --size 1G");
  const std::string cause = "8 GiB was held by " + std::string(getpwuid(geteuid())->pw_name) +
                            "'s pid " + std::to_string(holder.pid());
  EXPECT_TRUE(Releases(holder));
  EXPECT_TRUE(Holds(waiter));
  EXPECT_TRUE(Releases(waiter));
  job.WriteLine("");
  ASSERT_EQ(job.Wait(), 0);
  ASSERT_TRUE(Eventually([&] { return daemon_.Device().clients.empty(); }));

  EXPECT_TRUE(
      Has(Do("why late"), {"in 'default/late.job-1' got", "after waiting", "\nWhy: " + cause}));
  EXPECT_TRUE(Has(Do("why"), {"'default/late.job-1' got", "after waiting"}));
  const std::string events = Do("events --ring activity --domain late");
  EXPECT_TRUE(Has(events, {"default/late.job-1", "waited", cause}));
  EXPECT_FALSE(Has(absl::StrReplaceAll(events, {{cause, ""}}), {"8 GiB"}));
}

TEST_F(StatusTest, WaitsThatAreOverAreAddedUp) {
  for (int round = 0; round < 2; ++round) {
    Child holder = Hold("--domain default --size 8G");
    Child waiter = Wait("--domain default --size 1G");
    EXPECT_TRUE(Releases(holder));
    EXPECT_TRUE(Holds(waiter));
    EXPECT_TRUE(Releases(waiter));
  }
  Duration total{};
  for (const EventRecord& event : daemon_.Activity()) {
    const std::string waited = JsonAt(event.json, "/waited_ns").value_or("0");
    total += Duration(std::strtoll(waited.c_str(), nullptr, 10));
  }
  EXPECT_TRUE(Has(Do("why"), {"In all, 2 waits took " + FormatDuration(total) + ";"}));
}

TEST_F(StatusTest, AWaitForAMinIsFoundAfterwards) {
  Child holder = Hold("--domain default --size 8G");
  Child job = daemon_.SpawnCli(Words("run --name late --device 0 --min 1G -- true"));
  ASSERT_TRUE(Eventually([&] { return daemon_.Device().waiters == 1; }));
  const std::string status = Do("status");
  EXPECT_FALSE(Has(status, {"membroker run"})) << "the job has a second row";
  EXPECT_TRUE(Has(RowWith(status, "late"), {" true"}));
  EXPECT_TRUE(Releases(holder));
  ASSERT_EQ(job.Wait(), 0);
  EXPECT_TRUE(Has(Do("why late"), {"'default/late.job-1' got room for 1 GiB on device 0",
                                   "after waiting", "Why: 8 GiB was held by "}));
}

TEST_F(StatusTest, AWaitWithoutAGrantIsNotHiddenByOneWithAGrant) {
  Child holder = Hold("--domain default --size 8G");
  Child job = Start("run --name late --device 0 --min 2G -- true");
  ASSERT_TRUE(Eventually([&] { return daemon_.Device().waiters == 1; }));
  Child waiter = Start("hold --domain default --size 1G --wait 1m");
  ASSERT_TRUE(Eventually([&] { return daemon_.Device().waiters == 2; }));
  EXPECT_TRUE(Releases(holder));
  EXPECT_TRUE(Holds(waiter));
  ASSERT_EQ(job.Wait(), 0);
  EXPECT_TRUE(Has(Do("why"), {"got room for 2 GiB", "got 1 GiB"}));
}

TEST_F(StatusTest, AWaitThatWasGivenUpIsFoundAfterwards) {
  const Child holder = Hold("--domain default --size 8G");
  { const Child waiter = Wait("--domain default --size 1G"); }
  ASSERT_TRUE(Eventually([&] { return daemon_.Device().waiters == 0; }));
  EXPECT_TRUE(Has(Do("why"), {"stopped asking for 1 GiB", "after waiting", "Why: 8 GiB was held"}));
}

TEST_F(StatusTest, AWaitComesBeforeAnOlderRefusalAndIsHiddenByANewerOne) {
  Child holder = Hold("--domain default --size 8G");
  EXPECT_TRUE(Failed(Try("hold --domain default --size 9G"), 3));
  Child waiter = Wait("--domain default --size 1G");
  EXPECT_TRUE(Releases(holder));
  EXPECT_TRUE(Holds(waiter));
  const std::string text = Do("why default");
  EXPECT_TRUE(Has(Lines(text).front(), {"got 1 GiB"}));
  EXPECT_TRUE(Has(text, {"was refused 9 GiB"}));
  EXPECT_TRUE(Failed(Try("hold --domain default --size 10G"), 3));
  EXPECT_TRUE(Has(Lines(Do("why default")).front(), {"was refused 10 GiB"}));
}

TEST_F(StatusTest, AnEndedJobWithNothingToExplainIsNoError) {
  Do("run --name calm -- " + CliProgram() + " hold --domain default/calm.job-1 --size 2M --for 0");
  ASSERT_TRUE(Eventually([&] { return daemon_.Device().clients.empty(); }));
  EXPECT_EQ(Do("why calm"), "the daemon knows of no wait or refusal for 'default/calm.job-1'\n");
  const RunResult unknown = Try("why night");
  EXPECT_TRUE(Failed(unknown, 2, {"no domain or running job 'night'"}));
  EXPECT_FALSE(Has(unknown.err, {"go back"}));
}

TEST_F(StatusTest, AnUnusedDeviceAfterTheFirstTakesOneLine) {
  const auto idle = membroker::Client::Connect({.socket = daemon_.socket()});
  const std::string last = Lines(Do("status")).back();
  EXPECT_TRUE(Has(last, {"Device 1: ", daemon_.Device(1).uuid, ": unused, capacity 4 GiB"}));
  const Child hold = Hold("--domain default --size 1G --device 1");
  EXPECT_TRUE(Has(Do("status"), {"8 GiB total = 0 B held", "4 GiB total = 1 GiB held"}));
}

TEST_F(StatusTest, RootIsListedByName) {
  EXPECT_TRUE(Has(RowWith(Do("domain set a --users 0,61001"), "a"), {" root,61001"}));
}

TEST_F(StatusTest, ADomainKeepsToItsDevices) {
  Do("domain set a --devices " + daemon_.Device(1).uuid);
  Do("hold --domain a --size 2M --for 0 --device 1");
  const RunResult elsewhere = Try("hold --domain a --size 2M --for 0");
  EXPECT_NE(elsewhere.exit_code, 0);
  EXPECT_TRUE(Has(elsewhere.err, {"'a'", "device"}));
}

TEST_F(StatusTest, ACapOfZeroIsNotNoLimit) {
  Do("domain set a --max 0");
  EXPECT_EQ(daemon_.Device().Domain("a").max, Bytes());
  EXPECT_TRUE(Failed(Try("hold --domain a --size 1"), 3));
}

TEST_F(StatusTest, OnlyAnUnusedDomainIsRemovedAndItsNameGetsANewGeneration) {
  Do("domain set a/b");
  const uint64_t generation = daemon_.Device().Domain("a/b").generation;
  Child hold = Hold("--domain a/b --size 64M");
  EXPECT_TRUE(Failed(Try("domain rm a/b"), 1, {"'a/b'", "64 MiB"}));
  EXPECT_TRUE(Releases(hold));
  EXPECT_TRUE(Eventually([&] { return daemon_.Device().clients.empty(); }));
  EXPECT_TRUE(Failed(Try("domain rm a"), 1, {"'a/b'"}));
  EXPECT_TRUE(Failed(Try("domain rm default"), 1, {"'default'"}));

  EXPECT_EQ(Do("domain rm a/b"), "removed 'a/b'\n");
  EXPECT_THROW(daemon_.Device().Domain("a/b"), std::exception);
  Do("domain set a/b");
  EXPECT_GT(daemon_.Device().Domain("a/b").generation, generation);
}

TEST_F(StatusTest, AFrozenDomainFreesButGetsNothingUntilItIsThawed) {
  Do("domain set a/b");
  Child hold = Hold("--domain a/b --size 64M");
  Do("domain freeze a");
  EXPECT_TRUE(Has(RowWith(Do("status"), "frozen"), {"a 64 MiB"}));
  EXPECT_EQ(Settings("frozen"), "true");
  EXPECT_TRUE(Failed(Try("hold --domain a/b --size 2M"), 3, {"frozen"}));
  EXPECT_EQ(daemon_.Failures().at(0).reason, "frozen");
  EXPECT_TRUE(Releases(hold));
  EXPECT_EQ(daemon_.Held("a"), Bytes());

  Do("domain thaw a");
  EXPECT_EQ(Settings("frozen"), "false");
  Do("hold --domain a/b --size 2M --for 0");
}

}  // namespace
}  // namespace mb::test
