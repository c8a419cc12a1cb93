// What the core does when a bug has made its accounts wrong.

#include <csignal>

#include "daemon/core/ledger/account_table.h"
#include "daemon/core/parts.h"
#include "tests/daemon/core/broker_fixture.h"

// The abort is intended, so it must not reach a sanitizer's handler, whose report fails the run.
#define EXPECT_ABORT(statement, message) \
  EXPECT_EXIT(                           \
      {                                  \
        std::signal(SIGABRT, SIG_DFL);   \
        statement;                       \
      },                                 \
      testing::KilledBySignal(SIGABRT), message)

namespace mb::core {
namespace {

class OneAccountTest : public ::testing::Test {
 protected:
  OneAccountTest() {
    ledger_.OpenDevice(root_, GiB(1), GiB(1), Bytes());
    ledger_.OpenClient(client_.account, root_, client_);
    ledger_.AddClientAccount(client_.account);
  }

  Ledger ledger_;
  DeviceAccount root_;
  ClientDeviceState client_;
};
using LedgerDeathTest = OneAccountTest;

TEST_F(LedgerDeathTest, ADoubleCreditAbortsWithTheFigures) {
  ledger_.Charge(client_.account, Bytes(10), {});
  ledger_.Credit(client_.account, Bytes(7), {});
  EXPECT_ABORT(ledger_.Credit(client_.account, Bytes(7), {}),
               "7 bytes were credited to the account of a client, whose 'held' is only 3 bytes");
}

TEST_F(LedgerDeathTest, SoDoesTakingTooMuchFromAnyOtherSum) {
  ledger_.Charge(client_.account, Bytes(10), {});
  EXPECT_ABORT(ledger_.CreditShared(client_.account, Bytes(1), {}), "'shared' is only 0");
  EXPECT_ABORT(Ledger::RemoveCached(client_.account, Bytes(1)), "'cached' is only 0");
  EXPECT_ABORT(Ledger::ChangeSlack(client_.account, Bytes(1), Bytes(2)), "'slack' is only 0");
}

TEST_F(OneAccountTest, ANewAccountDoesNotInheritTheTableEntryOfAnOldOne) {
  AccountTable<int> table(ledger_.indexer());
  table[client_.account] = 1;
  for (int round = 0; round < 2; ++round) {
    ClientDeviceState other;
    ledger_.OpenClient(other.account, root_, other);
    EXPECT_EQ(other.account.index(), 2U);
    EXPECT_EQ(std::exchange(table[other.account], 5), 0);
  }
  EXPECT_EQ(table[client_.account], 1);
}

class SelfCheckTest : public BrokerTest {
 protected:
  SelfCheckTest() { Start({.devices = {{"GPU-0", GiB(8), GiB(8)}}, .check_invariants = true}); }

  // Stands in for a bug: the device counts memory that the ledger was never charged for.
  void Corrupt() { const_cast<Parts&>(broker().parts()).state.devices[0].quarantined += Bytes(5); }
};
using SelfCheckDeathTest = SelfCheckTest;

TEST_F(SelfCheckDeathTest, ASmallStateIsCheckedAfterEveryEvent) {
  Take(Join("default"), MiB(2));
  Corrupt();
  EXPECT_ABORT(broker().OnTick(), "device 0, the device: held is 2097152, but adds up to 2097157");
}

TEST_F(SelfCheckDeathTest, ALargeStateIsCheckedLessOften) {
  const Caller client = Join("default");
  Ask(client, {.size = MiB(2), .count = 1280});
  Corrupt();
  for (int event = 0; event < 10; ++event) broker().OnTick();
  EXPECT_ABORT(for (int event = 0; event < 20; ++event) broker().OnTick(), "adds up to");
}

TEST_F(SelfCheckTest, ARestoreThatDoesNotAddUpFailsAndAnEmptyOneCanFollow) {
  node().Restart({.devices = {{"GPU-0", GiB(8), GiB(8)}}});
  Take(Join("default"), MiB(2));
  JournalState saved;
  broker().DumpState([&](const Record& record) { saved.Apply(record); });

  Start({.devices = {{"GPU-0", GiB(8), GiB(8), Bytes(), true}}, .check_invariants = true});
  Set("a/b", Limits(GiB(1), GiB(2)));
  broker().OnSample(0, DeviceSample{GiB(3)}, false);
  Corrupt();
  const absl::Status failed = broker().Restore(saved);
  EXPECT_TRUE(absl::IsDataLoss(failed)) << failed;
  EXPECT_FALSE(broker().HasClients());
  EXPECT_EQ(node().journal, "");

  EXPECT_EQ(broker().Restore({}), absl::OkStatus());
  EXPECT_TRUE(node().JournalAgrees());
  EXPECT_EQ(Bytes(Device().held_bytes()), Bytes());
  EXPECT_EQ(Bytes(Device().unmanaged_bytes()), GiB(3));
  EXPECT_EQ(Bytes(Domain("a/b").min_bytes()), GiB(1));
  EXPECT_EQ(Bytes(Domain("a/b").max_bytes()), GiB(2));
}

}  // namespace
}  // namespace mb::core
