// The core takes over from the journal that release 0.1.0 wrote. make_fixtures.py says what is in
// it: a job, and two holders of which one came through a listener.

#include "daemon/state/journal_format.h"
#include "tests/daemon/core/shared_fixture.h"
#include "tests/support/temp_dir.h"

namespace mb::core {
namespace {

class ReleasedJournal : public SharedTest {
 protected:
  ReleasedJournal() {
    Start(settings_);
    node().journal = file_;
    Restart();
  }

  void Restart() {
    std::set<ChargeId> buffers;
    for (const auto& [key, buffer] : saved_.buffers) buffers.insert(buffer.seal.sealed->id);
    node().Restart(settings_, buffers, [&] {
      EXPECT_TRUE(broker().SetDomain("serving", Limits(MiB(256), GiB(1))).ok());
      EXPECT_TRUE(broker().SetDomain("pod", {}).ok());
    });
    Settle();
  }

  Caller HolderIn(const std::string& domain) const {
    for (const auto& [id, client] : saved_.clients) {
      if (client.record.domain == domain) return {client.record.process, id};
    }
    throw std::logic_error("the journal has no client of " + domain);
  }

  const std::string file_ = test::ReadFile(MB_FIXTURES "/broker.sock.journal");
  const JournalState saved_ = state::DecodeJournal(file_).value().saved;
  const Settings settings_{.devices = {{saved_.devices.uuids.at(0), GiB(8), GiB(6)}}};
};

TEST_F(ReleasedJournal, EveryChargeAndJobIsKeptAlsoOnceItIsRewritten) {
  for (int round = 0; round < 2; ++round) {
    // The figure that the release gave in its record of each holder's refusal.
    EXPECT_EQ(Bytes(Domain("serving").held_bytes()), MiB(144));
    EXPECT_EQ(Bytes(Domain("pod").held_bytes()), MiB(144));
    EXPECT_EQ(Bytes(Domain("serving/job-1").min_bytes()), MiB(32));
    EXPECT_EQ(Bytes(Domain("serving/job-1").max_bytes()), MiB(128));
    EXPECT_NE(node().journal.substr(0, 12), file_.substr(0, 12)) << "it has today's format";
    Restart();
  }
  for (const auto& [id, process] : saved_.processes) Die({id});
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(12)) << "the two kept buffers";
}

TEST_F(ReleasedJournal, EachBufferOpensForItsMakerAlone) {
  EXPECT_EQ(Names(), "pod::weights weights");
  const Opened on_node = Result(Open(HolderIn("serving"), {.name = "weights"}));
  const Opened in_pod = Result(Open(HolderIn("pod"), {.name = "weights"}));
  EXPECT_NE(on_node.sealed->id, in_pod.sealed->id);
  EXPECT_EQ(in_pod.sealed->size, MiB(6));
  EXPECT_EQ(in_pod.sealed->metadata.user_data, "version 1");
  EXPECT_EQ(Outcome(Open(Join("default", 61001), {.name = "weights", .owner = 0})), "NOT_FOUND");
}

}  // namespace
}  // namespace mb::core
