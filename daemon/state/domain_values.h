#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/core/settings.h"

namespace mb::state {

// Settings as text, by key. Equal settings have equal text, however they were first written.
using Values = std::map<std::string, std::string>;

// `uuids` are the daemon's devices. Text names them by UUID, since a reboot may move an index.
Values ToValues(const core::DomainChange& change, const std::vector<std::string>& uuids);

// Passes over a device that the daemon lacks. The error is NotFound if that leaves a domain none,
// and else InvalidArgument.
absl::StatusOr<core::DomainChange> FromValues(const Values& values,
                                              const std::vector<std::string>& uuids);

}  // namespace mb::state
