// The real daemon, killed under clients that speak the wire API.

#include <sys/resource.h>
#include <sys/stat.h>

#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "daemon/state/journal_format.h"
#include "tests/integration/expect.h"
#include "tests/integration/raw_client.h"

namespace mb::test {
namespace {

class Restart : public testing::Test {
 protected:
  static std::string Team(const std::string& max) {
    return "[[domain]]\nname = 'team'\nmax = '" + max + "'\n";
  }
  static void Redial(RawClient& client) {
    client.Do("disconnect");
    client.Do("hang_up");
  }
  std::string JournalPath() const { return daemon_.socket() + ".journal"; }
  void ReplaceJournal(const std::string& bytes) const {
    daemon_.folder().Write("broker.sock.journal", bytes);
  }

  TempDir etc_;
  TestDaemon daemon_{{.arguments = {"--config", etc_.Write("config.toml", Team("64M"))}}};
};

TEST_F(Restart, RunningAndStoppedClientsKeepTheirDataAndTheirCharges) {
  RawClient running(daemon_, "team");
  RawClient stopped(daemon_, "team");
  RawClient dying(daemon_, "team");
  const uint64_t first = running.HoldMapped(MiB(20), 'r');
  const uint64_t second = stopped.HoldMapped(MiB(30), 's');
  dying.HoldMapped(MiB(10), 'd');
  stopped.process().Signal(SIGSTOP);
  daemon_.Stop(SIGKILL);
  dying.process().Signal(SIGKILL);
  dying.process().Wait();
  daemon_.Restart();

  RawClient newcomer(daemon_, "team");
  EXPECT_TRUE(newcomer.Allocate(MiB(16)).has_refusal());
  const uint64_t third = newcomer.HoldMapped(MiB(14));
  EXPECT_EQ(newcomer.Do("contents", third), "zeros");
  EXPECT_EQ(daemon_.Device().HeldBy(stopped.process().pid()), MiB(30));
  EXPECT_EQ(newcomer.Held(), MiB(64));
  EXPECT_TRUE(Mentions(daemon_.Log(), {"50 MiB held", "2 alive, 1 ended"}));

  // An upgrade ends the daemon with SIGTERM.
  EXPECT_EQ(daemon_.Stop(), 0);
  daemon_.Restart();
  stopped.process().Signal(SIGCONT);
  EXPECT_EQ(running.Do("contents", first), "r");
  EXPECT_EQ(stopped.Do("contents", second), "s");
  Redial(stopped);
  EXPECT_EQ(stopped.Free(second, "unmapped: true"), absl::OkStatus());
  running.process().Signal(SIGKILL);
  EXPECT_TRUE(Eventually([&] { return stopped.Held() == MiB(14); }));
  EXPECT_EQ(stopped.Device().cached_bytes(), 0U);
}

TEST_F(Restart, RingSequencesGoOnAndRecordWhoDiedMeanwhile) {
  RawClient client(daemon_, "team");
  client.Hold(MiB(2));
  const uint64_t last = client.Events("ACTIVITY").back().sequence();
  daemon_.Stop(SIGKILL);
  client.process().Signal(SIGKILL);
  client.process().Wait();
  daemon_.Restart();
  const v1::Event death = RawClient(daemon_).Events("ACTIVITY").back();
  EXPECT_EQ(death.sequence(), last + 1);
  EXPECT_EQ(death.kind(), v1::EVENT_KIND_DEATH);
  EXPECT_EQ(death.pid(), client.pid());
}

TEST_F(Restart, ATicketAloneYieldsNothingAndReissueGivesZeroedMemory) {
  RawClient client(daemon_);
  const uint64_t run = client.Attach("domain: 'team'").run_id();
  const uint64_t segment = client.HoldMapped(MiB(64), 'x');
  daemon_.Restart();
  Redial(client);

  EXPECT_EQ(client.Do("map", segment), "denied");
  const v1::Grant grant =
      client.Get<v1::ReissueResponse>("Reissue", absl::StrCat("ids: ", segment)).grant();
  EXPECT_GT(grant.run_id(), run);
  EXPECT_EQ(client.Next<v1::Notice>(client.Start("Listen")).value().run_id(), grant.run_id());
  ASSERT_EQ(client.Do("map", grant.segments(0).ticket()), "ok");
  EXPECT_EQ(client.Do("contents", segment), "zeros");
  EXPECT_EQ(client.Held(), MiB(64));
}

TEST_F(Restart, AKillAtAnyInstantLosesNothingThatWasAnsweredAndRepeatsNothing) {
  RawClient client(daemon_, "default");
  const uint64_t reservation =
      client.Get<v1::ReserveResponse>("Reserve", "empty: true").reservation().id();
  std::mt19937 random(1);
  uint64_t request = 0;
  for (int kills = 0; kills < 12; ++kills) {
    const std::jthread killer(
        [pid = daemon_.pid(), delay = std::chrono::microseconds(random() % 60'000)] {
          std::this_thread::sleep_for(delay);
          kill(pid, SIGKILL);
        });
    const auto grow = [&] {
      return client.Try("Reserve", absl::StrCat("request_id: ", request, " size_bytes: 1 ",
                                                "reservation_id: ", reservation));
    };
    // Thousands of records at a time, so that some kills meet a rewrite.
    const auto churn = [&] {
      const std::string id = absl::StrCat((uint64_t{1} << 40) + request);
      return client.Try("Allocate", "lazy: true size_bytes: 1 count: 2000 request_id: " + id)
                 .ok() &&
             client.Try("Free", "undo_request_id: " + id).ok();
    };
    do {
      ++request;
    } while (grow().ok() && churn());
    ASSERT_EQ(daemon_.Stop(SIGKILL), 128 + SIGKILL);
    daemon_.Restart();
    Redial(client);
    ASSERT_EQ(grow(), absl::OkStatus()) << daemon_.Log();
    ASSERT_EQ(client.Held(), Bytes(request));
  }
}

TEST_F(Restart, ChargesOutliveTheirDomainsPlaceInTheConfiguration) {
  RawClient client(daemon_, "team");
  const uint64_t segment = client.Hold(MiB(32));
  etc_.Write("config.toml", Team("8M"));
  daemon_.Restart();
  EXPECT_EQ(daemon_.Device().Domain("team").max, MiB(8));
  EXPECT_EQ(daemon_.Held("team"), MiB(32));

  etc_.Write("config.toml", "version = 1");
  daemon_.Restart();
  EXPECT_EQ(daemon_.Held("team"), MiB(32));
  Redial(client);
  EXPECT_EQ(client.Free(segment), absl::OkStatus());
}

TEST_F(Restart, AfterARebootNoProcessIsTakenForAnEarlierOne) {
  RawClient client(daemon_, "team");
  const uint64_t segment = client.Hold(MiB(2));
  daemon_.Stop(SIGKILL);
  const std::string bytes = ReadFile(JournalPath());
  const std::string boot = state::DecodeJournal(bytes).value().boot_id;
  // An empty state's frame ends the head, and any number of frames may follow it.
  const auto nothing = [](core::RecordSink /*sink*/) {};
  std::string empty;
  state::EncodeFrame({}, empty);
  const size_t state_start = state::EncodeHead(boot, nothing).size() - empty.size();
  ReplaceJournal(state::EncodeHead("another boot", nothing) + bytes.substr(state_start));
  daemon_.Restart();

  EXPECT_TRUE(Mentions(daemon_.Log(), {"0 alive, 1 ended"}));
  Redial(client);
  EXPECT_EQ(client.Held(), Bytes());
  EXPECT_TRUE(FailsWith(client.Free(segment), absl::StatusCode::kNotFound));
}

TEST_F(Restart, ADamagedOrNewerJournalIsNamedSetAsideAndNotTrusted) {
  int count = 0;
  for (const auto& [place, word] : {std::pair(8, "newer"), {90, "damaged"}, {0, "no journal"}}) {
    RawClient client(daemon_, "team");
    const uint64_t segment = client.Hold(MiB(2));
    daemon_.Stop(SIGKILL);
    std::string bytes = ReadFile(JournalPath());
    ++bytes.at(place);
    ReplaceJournal(bytes);
    daemon_.Restart();

    const std::string aside = absl::StrCat(JournalPath(), ".old-", ++count);
    EXPECT_TRUE(Mentions(daemon_.Log(), {word, "set aside as " + aside}));
    EXPECT_TRUE(ReadFile(aside) == bytes);
    Redial(client);
    EXPECT_EQ(client.Held(), Bytes());
    EXPECT_TRUE(FailsWith(client.Free(segment), absl::StatusCode::kNotFound));
  }
}

TEST_F(Restart, WhileTheJournalCannotBeWrittenFreesWorkAndGrantsSayWhyNot) {
  RawClient client(daemon_, "team");
  const uint64_t segment = client.HoldMapped(MiB(2), 'x');
  const uint64_t freed = client.Hold(MiB(4));
  const auto limit_files = [&](rlim_t size) {
    const rlimit limit{size, RLIM_INFINITY};
    ASSERT_EQ(prlimit(daemon_.pid(), RLIMIT_FSIZE, &limit, nullptr), 0);
  };
  const std::string request = "request_id: 1 size_bytes: 1000";
  limit_files(64);
  EXPECT_TRUE(FailsWith(client.Try("Reserve", request), absl::StatusCode::kUnavailable,
                        {"cannot write the journal", JournalPath(), "room"}));
  EXPECT_EQ(client.Free(freed), absl::OkStatus());
  limit_files(RLIM_INFINITY);
  EXPECT_TRUE(Eventually([&] { return client.Try("Reserve", request).ok(); }));
  EXPECT_TRUE(Mentions(daemon_.Log(), {"has room again"}));

  daemon_.Restart();
  EXPECT_EQ(daemon_.Held("team"), MiB(2) + Bytes(1000));
  EXPECT_EQ(client.Do("contents", segment), "x");
}

TEST_F(Restart, NeedsNoRoomForNewRings) {
  RawClient client(daemon_, "team");
  client.Hold(MiB(2));
  const uint64_t last = client.Events("ACTIVITY").back().sequence();
  // No file can be made under these names.
  for (const char* draft : {"failures-0.ring.new", "activity-0.ring.new"}) {
    ASSERT_EQ(mkdir(daemon_.folder().Path(draft).c_str(), 0700), 0);
  }
  daemon_.Restart();
  Redial(client);
  client.Hold(MiB(2));
  EXPECT_EQ(client.Held(), MiB(4));
  EXPECT_EQ(daemon_.Activity().back().sequence, last + 1);
}

}  // namespace
}  // namespace mb::test
