// Real processes sharing one GPU through the daemon.

#include <algorithm>
#include <csignal>
#include <deque>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/os/processes.h"
#include "tests/gpu/client.h"
#include "tests/support/gpu_test.h"

namespace mb::test {
namespace {

// The test's own process never becomes a client, so every test can end by checking that the
// device's used memory is back at its starting figure.
class BrokerTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!ready()) return;
    free_at_start_ = FreeOnDevice();
    StartDaemon();
  }

  void TearDown() override {
    if (!free_at_start_) return;
    clients_.clear();
    EXPECT_TRUE(Eventually([&] { return daemon().Device().held.zero(); }));
    EXPECT_EQ(daemon().Stop(), 0) << daemon().Log();
    EXPECT_TRUE(Eventually([&] { return FreeOnDevice() >= *free_at_start_; }))
        << FormatBytes(*free_at_start_ - FreeOnDevice()) << " did not return to the device";
  }

  static Bytes FreeOnDevice() {
    size_t free = 0;
    size_t total = 0;
    gpu().Check(gpu().driver().MemGetInfo(&free, &total));
    return Bytes(free);
  }

  // That many `parts` of the card.
  static Bytes Share(uint64_t count, uint64_t parts) {
    return RoundDown(Bytes(gpu().total().count() / parts * count), kSegmentUnit);
  }

  void SetDomain(const std::string& name, const std::string& limit, Bytes size) {
    daemon().CliOutput({"domain", "set", name, limit, std::to_string(size.count())});
  }

  GpuClient& Start() { return clients_.emplace_back(daemon().environment()); }
  GpuClient& Join(const std::string& domain, Bytes peak = {}) {
    GpuClient& client = Start();
    client.Do("connect", domain, peak);
    return client;
  }

  size_t CountActivity(const std::string& kind, std::optional<pid_t> pid = {}) {
    const std::vector<EventRecord> records = daemon().Activity();
    EXPECT_EQ(records.at(0).sequence, 1) << "the ring has lost records";
    return std::count_if(records.begin(), records.end(), [&](const EventRecord& record) {
      return record.kind == kind && (!pid || record.pid == pid);
    });
  }

  std::deque<GpuClient> clients_;
  std::optional<Bytes> free_at_start_;
};

TEST_F(BrokerTest, FourProcessesInTwoDomainsRunKernelsOnTheirOwnMemory) {
  SetDomain("serving", "--max", MiB(128));
  SetDomain("training", "--max", MiB(128));
  for (const char* domain : {"serving", "serving", "training", "training"}) {
    Join(domain).Do("allocate", MiB(64));
  }
  for (GpuClient& client : clients_) client.Do("spin", client.pid(), 100);

  for (GpuClient& client : clients_) {
    EXPECT_EQ(client.Ask("verify", client.pid()), "0");
    EXPECT_EQ(daemon().Device().HeldBy(client.pid()), MiB(64));
  }
  EXPECT_EQ(daemon().Held("serving"), MiB(128));
  EXPECT_EQ(daemon().Held("training"), MiB(128));
  for (GpuClient& client : clients_) {
    client.CloseInput();
    EXPECT_EQ(client.Wait(), 0) << client.err();
  }
}

TEST_F(BrokerTest, ClientKilledInMidKernelHarmsNobody) {
  SetDomain("shared", "--max", MiB(64));
  GpuClient& neighbour = Join("shared");
  neighbour.Do("allocate", MiB(32));
  neighbour.Do("fill", 1);
  GpuClient& heir = Join("shared");

  for (int round = 0; round < 3; ++round) {
    GpuClient& victim = Join("shared");
    victim.Do("allocate", MiB(32));
    victim.Do("spin", 2, 20'000);
    // The heir waits for the victim's very memory, and writes to it as soon as it has it.
    heir.Send("allocate", MiB(32), 20'000);
    heir.Send("fill", 3);
    ASSERT_TRUE(Eventually([&] { return daemon().Device().waiters == 1; }));
    victim.Signal(SIGKILL);

    EXPECT_EQ(heir.ReadLine(), "ok");
    EXPECT_EQ(heir.ReadLine(), "ok");
    EXPECT_EQ(victim.Wait(), 128 + SIGKILL);
    EXPECT_EQ(heir.Ask("verify", 3), "0");
    EXPECT_EQ(neighbour.Ask("verify", 1), "0");
    EXPECT_EQ(CountActivity("death", victim.pid()), 1);
    heir.Do("free");
  }
}

TEST_F(BrokerTest, CapRefusesAndTheCallbackRecovers) {
  SetDomain("serving", "--max", MiB(96));
  GpuClient& client = Join("serving");
  client.Do("allocate", MiB(64));
  EXPECT_EQ(client.Ask("allocate", MiB(48)), "refused reservation_limit");

  client.Do("spill");
  client.Do("allocate", MiB(80));
  client.Do("fill", 1);
  EXPECT_EQ(client.Ask("verify", 1), "0");
  EXPECT_EQ(daemon().Held("serving"), MiB(80));

  const std::vector<EventRecord> failures = daemon().Failures();
  ASSERT_EQ(failures.size(), 2);
  for (const EventRecord& failure : failures) {
    EXPECT_EQ(failure.pid, client.pid());
    EXPECT_EQ(failure.domain, "serving");
    EXPECT_EQ(failure.source, "reservation_limit");
  }
  EXPECT_EQ(failures[0].requested, MiB(48));
  EXPECT_EQ(failures[0].action, "");
  EXPECT_EQ(failures[1].requested, MiB(80));
  EXPECT_EQ(failures[1].action, "retry");
}

TEST_F(BrokerTest, AnotherDomainReadsOnlyZeros) {
  SetDomain("first", "--max", MiB(256));
  SetDomain("second", "--max", MiB(256));
  GpuClient& reader = Join("second");
  // The driver itself would hand out a small allocation with its earlier data.
  for (const Bytes size : {KiB(4), MiB(2), MiB(64)}) {
    GpuClient& writer = Join("first");
    writer.Do("allocate", size);
    writer.Do("fill", 1);
    ASSERT_EQ(writer.Ask("zero"), "no");
    writer.Do("free");
    writer.CloseInput();
    ASSERT_EQ(writer.Wait(), 0);
    // With its domain gone, the memory is back with the driver and free to be handed out again.
    ASSERT_TRUE(Eventually([&] { return daemon().Cli({"domain", "rm", "first"}).exit_code == 0; }));
    SetDomain("first", "--max", MiB(256));

    reader.Do("allocate", size);
    EXPECT_EQ(reader.Ask("zero"), "yes") << FormatBytes(size);
  }
}

TEST_F(BrokerTest, RogueProcessShrinksTheRoom) {
  if (on_stand_in() && !InFirstPidNamespace())
    GTEST_SKIP() << "this needs the driver's list of processes";
  SetDomain("serving", "--max", Share(6, 8));
  GpuClient& client = Join("serving");
  GpuClient& rogue = Start();
  rogue.Do("take", Share(5, 8));

  ASSERT_TRUE(Eventually([&] { return daemon().Device().unmanaged >= Share(5, 8); }));
  // The rest of it is contexts.
  EXPECT_LT(daemon().Device().unmanaged, Share(6, 8));
  EXPECT_EQ(client.Ask("allocate", Share(4, 8)), "refused physical");
  EXPECT_EQ(daemon().Failures().at(0).source, "physical");
  const std::string status = daemon().CliOutput({"status", "--json"});
  EXPECT_TRUE(absl::StrContains(JsonAt(status, "/devices/0/unmanaged").value_or(""),
                                absl::StrFormat("\"pid\":%d", rogue.pid())))
      << status;

  client.Send("allocate", Share(4, 8), 20'000);
  ASSERT_TRUE(Eventually([&] { return daemon().Device().waiters == 1; }));
  rogue.Signal(SIGKILL);
  EXPECT_EQ(client.ReadLine(), "ok") << client.err();
}

TEST_F(BrokerTest, HeapsWithPeaksOfTwiceTheCardAllFinishAndAGuaranteeNeverQueues) {
  constexpr int kTenants = 6;
  constexpr int kBursts = 4;
  constexpr int kBlocks = 8;
  const Bytes block = Share(2, kTenants * kBlocks);
  const Bytes guarantee = Share(1, 8);
  // Every page that is touched on the stand-in costs host memory.
  const auto touched = [](Bytes size) { return on_stand_in() ? KiB(256) : size; };
  SetDomain("guaranteed", "--min", guarantee);
  // Blocks end inside chunks, so a vmm heap needs up to 5% more than its live bytes.
  const Bytes live = block * kBlocks;
  const Bytes peak = TestHeapBacking() == Backing::kVmm ? live + Bytes(live.count() / 20) : live;
  for (int i = 0; i < kTenants; ++i) Start().Send("connect", "default", peak);
  for (GpuClient& tenant : clients_) ASSERT_EQ(tenant.ReadLine(), "ok");
  GpuClient& guaranteed = Join("guaranteed");
  // What the contexts of these new processes take must not come out of the guarantee.
  if (on_stand_in()) {
    for (GpuClient& client : clients_) client.Do("take", Share(1, 64));
  }

  for (int i = 0; i < kTenants * kBursts; ++i) {
    clients_[i % kTenants].Send("burst", block, kBlocks, touched(block), i * kBlocks);
  }
  int finished = 0;
  const auto all_finished = [&] {
    // Its whole guarantee, in a segment too large to stay in the pool.
    guaranteed.Do("allocate", guarantee, 20'000);
    guaranteed.Do("free");
    for (int i = 0; i < kTenants; ++i) {
      while (const std::optional<std::string> wrong = clients_[i].ReadLine(Duration::zero())) {
        EXPECT_EQ(*wrong, "0") << clients_[i].err();
        ++finished;
      }
    }
    return finished == kTenants * kBursts || HasFailure();
  };
  EXPECT_TRUE(Eventually(all_finished)) << finished << " bursts finished";

  EXPECT_EQ(daemon().Failures().size(), 0);
  EXPECT_GT(CountActivity("ask"), 0) << "the tenants never ran short";
  EXPECT_EQ(CountActivity("wait", guaranteed.pid()), 0) << daemon().Cli({"why", "guaranteed"});
}

TEST_F(BrokerTest, PythonExampleNeedsOnlyTheProtoFiles) {
  Child example = daemon().Spawn(RawClientExample());

  ASSERT_EQ(example.Wait(), 0) << example.err();
  EXPECT_TRUE(absl::StartsWith(example.out(), "wrote and verified 4194304 bytes")) << example.out();
  EXPECT_EQ(CountActivity("grant", example.pid()), 1);
  EXPECT_EQ(CountActivity("free", example.pid()), 1);
}

TEST_F(BrokerTest, DoctorFindsNothingWrong) {
  // The fixture's daemon serves only one GPU, which `doctor` would warn of.
  const RunResult doctor = TestDaemon({.backend = TestBackend::kCuda}).Cli({"doctor"});

  EXPECT_EQ(doctor.exit_code, 0) << doctor;
  for (const std::string& part : {gpu().uuid() + "): allocated", std::string("All is well.")}) {
    EXPECT_TRUE(absl::StrContains(doctor.out, part)) << doctor;
  }
}

TEST_F(BrokerTest, DemoUsesTheGpu) {
  const RunResult demo = RunProgram({CliProgram(), "demo", "--backing", NameOf(TestPolicy())});

  EXPECT_EQ(demo.exit_code, 0) << demo;
  EXPECT_TRUE(absl::StrContains(demo.out, gpu().uuid())) << demo;
  EXPECT_TRUE(absl::StrContains(demo.out, "spilled to the host")) << demo;
}

}  // namespace
}  // namespace mb::test
