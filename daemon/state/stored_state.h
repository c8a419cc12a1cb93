#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/state/domain_values.h"

// What operators changed while a daemon ran, and its format. The file is text:
//
//   membroker-state VERSION CHECKSUM
//   domain NAME [configured] [removed] [frozen] KEY=VALUE... file.KEY=VALUE...
//   listener NAME KEY=VALUE...
//
// The checksum, in hexadecimal, covers the lines after the first. Words have C's escapes.
namespace mb::state {

inline constexpr uint32_t kStoredStateVersion = 1;

struct StoredDomain {
  // Its entry in the configuration, when that was last read.
  std::optional<Values> configured;
  Values changed;
  bool frozen = false;
  bool removed = false;

  bool operator==(const StoredDomain&) const = default;
};

using StoredDomains = std::map<std::string, StoredDomain>;

struct StoredState {
  StoredDomains domains;
  std::map<std::string, Values> listeners;

  bool operator==(const StoredState&) const = default;
};

std::string EncodeStoredState(const StoredState& state);

// Takes any bytes. Every error is DataLoss, and completes "the file ...".
absl::StatusOr<StoredState> DecodeStoredState(std::string_view bytes);

// The file whose lines after the first are `lines`.
std::string SealStoredState(std::string_view lines);

}  // namespace mb::state
