// The journal, and the core that is restored from it. An input is a whole file, or else bare
// records, since random changes seldom get past a checksum.

#include "daemon/core/model/journal_state.h"
#include "daemon/state/journal_format.h"
#include "daemon/state/record_codec.h"
#include "daemon/state/record_reader_v1.h"
#include "tests/daemon/core/fake_node.h"
#include "tests/daemon/core/status_of.h"
#include "tests/fuzz/target.h"

namespace mb::fuzz {
namespace {

class Heir final : public core::FakeNode {
 public:
  using FakeNode::FakeNode;

  void Reply(core::CallId /*call*/, core::Answer /*answer*/) override {}
  void Record(RingKind /*ring*/, const Event& /*event*/) override {}
  void Notify(ClientId /*client*/, const core::Notice& /*notice*/) override {}
};

void RestoreFrom(const core::JournalState& saved) {
  const core::Settings settings{
      .devices = {{"HOST-0", GiB(1), GiB(1)}, {"HOST-1", GiB(1), GiB(1)}}};
  Heir heir(settings);
  RequireOk(heir.broker.Restore(saved));
  RequireOk(heir.broker.CheckInvariants());
  Require(heir.JournalAgrees(), "the new journal holds what was restored");

  for (const auto& [key, process] : saved.processes) heir.broker.OnDeath(process.peer.process);
  heir.DrainDevices();
  const Instant later = heir.Now() + std::chrono::hours(1);
  while (heir.StepClock(later)) heir.DrainDevices();
  RequireOk(heir.broker.CheckInvariants());
  const v1::GetStatusResponse status = core::StatusOf(heir.broker);
  for (const v1::DeviceStatus& device : status.devices()) {
    Require(device.held_bytes() == 0 && device.clients().empty(),
            "usage is zero once all have died");
  }
}

}  // namespace

void Try(std::string_view input) {
  const absl::StatusOr<state::JournalContents> contents = state::DecodeJournal(input);
  if (contents.ok()) return RestoreFrom(contents->saved);
  RequireClear(contents.status());

  for (const auto decode : {state::DecodeRecords, state::DecodeRecordsV1}) {
    core::JournalState saved;
    if (!decode(input, saved)) continue;
    const absl::Status sound = saved.Check();
    sound.ok() ? RestoreFrom(saved) : RequireClear(sound);
  }
}

}  // namespace mb::fuzz
