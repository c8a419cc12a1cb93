// The state file, and the settings in it. Random changes seldom get past a
// checksum, so each input is also tried under a right one.

#include "daemon/state/stored_state.h"
#include "tests/fuzz/target.h"

namespace mb::fuzz {
namespace {

void TryFile(std::string_view bytes) {
  const absl::StatusOr<state::StoredState> stored = state::DecodeStoredState(bytes);
  if (!stored.ok()) return RequireClear(stored.status());
  const absl::StatusOr<state::StoredState> again =
      state::DecodeStoredState(state::EncodeStoredState(*stored));
  Require(again.ok() && *again == *stored, "a state reads as it was written");

  const std::vector<std::string> uuids = {"HOST-0", "HOST-1"};
  for (const auto& [name, domain] : stored->domains) {
    const absl::StatusOr<core::DomainChange> change = state::FromValues(domain.changed, uuids);
    RequireOk(change.status());
    const state::SettingValues values = state::ToValues(*change, uuids);
    const absl::StatusOr<core::DomainChange> same = state::FromValues(values, uuids);
    Require(same.ok() && state::ToValues(*same, uuids) == values, "settings keep their values");
  }
}

}  // namespace

void Try(std::string_view input) {
  TryFile(input);
  TryFile(state::AddStoredStateHeader(input));
}

}  // namespace mb::fuzz
