// Spilling as the commands show it, with a raw client in the place of the agent.

#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/client/cli/cli_test.h"
#include "tests/integration/raw_client.h"

namespace mb::test {
namespace {

constexpr Bytes kMovable = GiB(6);
constexpr Bytes kUnmovable = MiB(2);

class ScriptedAgent {
 public:
  ScriptedAgent(const TestDaemon& daemon, const std::string& domain) : client_(daemon) {
    attached_ = client_.Attach("domain: '" + domain + "'");
    reservation_ = client_.Get<v1::ReserveResponse>("Reserve", SizeOf(kMovable + kUnmovable))
                       .reservation()
                       .id();
    notices_ = client_.Start("Listen");
    EXPECT_TRUE(client_.NextBytes(notices_).ok());
    EXPECT_TRUE(client_.Try("Offer", "spill: true").ok());
    Update("");
  }

  std::string pid() const { return absl::StrCat(client_.pid()); }
  const v1::AttachResponse& attached() const { return attached_; }

  v1::Spill NextSpill() {
    v1::Notice notice;
    while (!notice.has_spill()) notice = client_.Next<v1::Notice>(notices_).value();
    return notice.spill();
  }
  void Obey() {
    const v1::Spill ask = NextSpill();
    const Bytes size = std::min(Bytes(ask.bytes()), kMovable - spilled_);
    spilled_ += size;
    Update("");
    EXPECT_TRUE(client_.Try("Shrink", Target(size)).ok());
    Update(absl::StrCat("ask_id: ", ask.ask_id(), Move(size, false)));
  }
  RawClient::Call StartRestore() {
    const RawClient::Call call = client_.Start(
        "Reserve",
        Target(spilled_) + " restore_least_bytes: 2097152 attempt { wait_ms: 9223372036854 }");
    while (client_.Device().waiters().empty() && client_.Device().spilled_bytes() != 0) continue;
    return call;
  }
  void FinishRestore(RawClient::Call call) {
    EXPECT_EQ(client_.Next<v1::ReserveResponse>(call)->reservation().added_bytes(),
              spilled_.count());
    Update(Move(std::exchange(spilled_, {}), true));
  }
  void Update(const std::string& more) {
    const std::string figures =
        absl::StrCat("idle_ms: 0 movable_bytes: ", (kMovable - spilled_).count(),
                     " spilled_bytes: ", spilled_.count(), " host_bytes: ", spilled_.count(), " ");
    EXPECT_EQ(client_.Try("UpdateSpill", figures + more), absl::OkStatus());
  }

 private:
  static std::string SizeOf(Bytes size) { return absl::StrCat("size_bytes: ", size.count()); }
  static std::string Move(Bytes size, bool restore) {
    return absl::StrCat(" moves { duration_ns: 250000000 bytes: ", size.count(),
                        restore ? " restore: true }" : " }");
  }
  std::string Target(Bytes size) const {
    return absl::StrCat(SizeOf(size), " reservation_id: ", reservation_);
  }

  RawClient client_;
  v1::AttachResponse attached_;
  uint64_t reservation_ = 0;
  RawClient::Call notices_{};
  Bytes spilled_;
};

class SuspendTest : public CliTest {
 protected:
  SuspendTest() : CliTest({.config = "[spill]\nhost_budget = \"7GiB\"\n"}) {}

  // Its first line is the job's name, and it ends with its standard input.
  Child Run(Arguments flags) const {
    flags.insert(flags.begin(), "run");
    flags.insert(flags.end(), {"--", "sh", "-c", "echo $MEMBROKER_DOMAIN; read line; true"});
    return daemon_.SpawnCli(flags);
  }
};

TEST_F(SuspendTest, ThePidOfRunStandsForItsJobWhichWaitsUntilItIsResumed) {
  Child run = Run({});
  const std::string job = run.ReadLine().value();
  ScriptedAgent agent(daemon_, job);
  EXPECT_TRUE(agent.attached().has_why_no_spill() && agent.attached().why_no_spill().empty());

  Child suspend = Start(absl::StrCat("suspend ", run.pid()));
  agent.Obey();
  EXPECT_EQ(suspend.ReadLine(), "suspended " + job + ": 6 GiB moved to the host");
  EXPECT_EQ(suspend.ReadLine(), "2 MiB of pid " + agent.pid() +
                                    " stayed on device 0: small allocations, pools and arrays");
  EXPECT_EQ(suspend.Wait(), 0);

  const RawClient::Call restore = agent.StartRestore();
  EXPECT_TRUE(Has(Do("why"), {"a restore of 6 GiB", "suspended", "`membroker resume " + job}));
  EXPECT_TRUE(Has(Do("status"), {"6 GiB spilled", "(suspended)", "a resume (restore)"}));
  EXPECT_EQ(Do("resume " + job), "resumed " + job + "\n");
  agent.FinishRestore(restore);
  EXPECT_EQ(Do("resume " + job), job + " was not suspended\n");

  run.WriteLine("");
  EXPECT_EQ(run.Wait(), 0);
  EXPECT_TRUE(Has(run.err(), {"for memory; spilled to the host once, for "}));
}

TEST_F(SuspendTest, AJobsShortNameWillDoWhereItIsUnambiguous) {
  Child first = Run({"--name", "train"});
  ASSERT_EQ(first.ReadLine(), "default/train.job-1");
  EXPECT_TRUE(Has(Do("suspend train"), {"suspended default/train.job-1: "}));
  Child second = Run({"--name", "train"});
  ASSERT_EQ(second.ReadLine(), "default/train.job-2");
  EXPECT_TRUE(Has(RowWith(Do("status"), "train.job-1"), {"(suspended)"}));
  for (const std::string command : {"why", "suspend", "resume", "evict"}) {
    EXPECT_TRUE(Failed(Try(command + " train"), 2, {"2 jobs", "default/train.job-1"})) << command;
  }
  EXPECT_EQ(Do("resume train.job-1"), "resumed default/train.job-1\n");
  EXPECT_TRUE(Failed(Try("hold --domain default/train.job-2 --size 1T"), 3));
  Do("evict job-2");
  Do("evict train");

  EXPECT_EQ(Try("suspend default/train.job-1").err,
            "membroker: the job 'default/train.job-1' has ended\n");
  EXPECT_TRUE(Failed(Try("suspend train"), 2, {"no domain or running job called 'train'"}));
  EXPECT_TRUE(Has(Do("why train"), {"in 'default/train.job-2' was refused 1 TiB"}));
}

TEST_F(SuspendTest, AFailureNamesItsCause) {
  ScriptedAgent agent(daemon_, "default");
  Child suspend = Start("suspend " + agent.pid());
  agent.Update(
      absl::StrCat("outcome: SPILL_OUTCOME_HOST_FULL ask_id: ", agent.NextSpill().ask_id()));
  EXPECT_EQ(suspend.Wait(), 1);
  EXPECT_TRUE(Has(suspend.err(), {"could not be suspended", "too little memory"}));
  EXPECT_TRUE(Failed(Try("suspend default"), 2, {"no job"}));
  EXPECT_TRUE(Failed(Try("resume 1"), 2, {"no client for pid 1"}));
}

TEST_F(SuspendTest, ANoSpillJobKeepsItsMemoryAndSaysWhy) {
  Child run = Run({"--no-spill"});
  const std::string job = run.ReadLine().value();
  const ScriptedAgent agent(daemon_, job);
  EXPECT_TRUE(Has(agent.attached().why_no_spill(), {"--no-spill"}));
  EXPECT_TRUE(Failed(Try("hold --domain default --size 4G"), 3));
  EXPECT_TRUE(Has(Do("why"), {"Cannot be spilled:", "its job has --no-spill"}));
  EXPECT_TRUE(
      Has(Do("suspend " + job), {"0 B moved", "stayed on device 0: its job has --no-spill"}));
}

TEST_F(SuspendTest, ASpillForAWaiterShowsEverywhere) {
  ScriptedAgent agent(daemon_, "default");
  Child hold = Start("hold --domain default --size 4094M --peak 4094M");
  agent.Obey();
  ASSERT_TRUE(Holds(hold));

  const std::string json = Do("status --json");
  EXPECT_EQ(Values(json, "", "host_bytes host_budget_bytes"), "2147483648 7516192768");
  EXPECT_EQ(Values(json, "/devices/0", "spilled_bytes"), "2147483648");
  EXPECT_EQ(Values(json, "/devices/0/domains/0", "spilled_bytes"), "2147483648");
  EXPECT_EQ(Values(json, "/devices/0/clients/0", "spilled_bytes unmovable_bytes"),
            "2147483648 2097152");
  const std::string status = Do("status");
  EXPECT_TRUE(Has(status, {"  2 GiB spilled to the host\n", "Host: 2 GiB of the 7 GiB budget",
                           "segments of the client library"}));
  EXPECT_TRUE(Has(RowWith(status, "raw_client"), {" 4G 2G "}));
  EXPECT_TRUE(Has(Do("top --once"), {"SPILLED", "host 2G/7G"}));
  EXPECT_TRUE(Has(RowWith(Do("events --ring activity"), "spill"), {"2 GiB", "took 250 ms"}));
  EXPECT_TRUE(Has(Do("events --trace -"),
                  {R"("cat":"spill","name":"spill","id2")", R"("args":{"bytes":2147483648})"}));

  daemon_.Restart();
  EXPECT_EQ(Values(Do("status --json"), "/devices/0", "spilled_bytes"), "2147483648");
}

}  // namespace
}  // namespace mb::test
