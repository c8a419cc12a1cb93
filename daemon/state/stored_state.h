#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/state/domain_values.h"

// The domains and listeners that operators changed while a daemon ran, and the format of the file
// that keeps them. The file is text:
//
//   membroker-state VERSION CHECKSUM
//   configuration has-limits
//   domain NAME [configured] [removed] [frozen] KEY=VALUE... file.KEY=VALUE...
//   listener NAME KEY=VALUE...
//
// The checksum, in hexadecimal, covers the lines after the first. Words have C's escapes.
// Version 1 has neither the `configuration` line nor the key `restricted`.
namespace mb::state {

inline constexpr uint32_t kStoredStateVersion = 2;

struct StoredDomain {
  // The domain's entry in the configuration, when that was last read. If the entry has gone while a
  // domain below it stays, this is the entry's restrictions, which remain in force.
  std::optional<SettingValues> configured;
  SettingValues changed;
  bool frozen = false;
  bool removed = false;

  bool operator==(const StoredDomain&) const = default;
};

using StoredDomains = std::map<std::string, StoredDomain>;

struct StoredState {
  StoredDomains domains;
  std::map<std::string, SettingValues> listeners;
  // The configuration that was last in force had a domain, a budget or a quota.
  bool configuration_has_limits = false;

  bool operator==(const StoredState&) const = default;
};

std::string EncodeStoredState(const StoredState& state);

// Takes any bytes. Every error is DataLoss, and completes "the file ...".
absl::StatusOr<StoredState> DecodeStoredState(std::string_view bytes);

// Returns a whole file: the first line, with its checksum, and then `lines`.
std::string AddStoredStateHeader(std::string_view lines);

}  // namespace mb::state
