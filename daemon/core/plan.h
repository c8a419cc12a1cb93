#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/saved.h"
#include "daemon/core/settings.h"

namespace mb::core {

struct PlannedDomain {
  DomainChange settings;  // What it leaves out takes its default.
  bool frozen = false;
};

// Everything that an operator decides, as a whole. Only its end state must hold, so a guarantee
// can move from one domain to another. Jobs whose guarantees no longer fit lose them.
//
// `default` and the parents of a planned domain always belong to it. Any other domain that is not a
// job is removed, or retired if it is in use: it loses its guarantee, keeps its other settings,
// takes no new process, and ends with its last client and shared buffer.
struct Plan {
  std::vector<Bytes> budgets;  // By device.
  Timing timing;
  std::optional<PerUser> per_user;
  std::map<std::string, PlannedDomain> domains;
};

// Whether it is a user's own domain while there is a PerUser.
inline bool HasPersonalName(const std::string& name) { return ParentName(name) == "users"; }

}  // namespace mb::core
