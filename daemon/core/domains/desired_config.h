#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/api/settings.h"
#include "daemon/core/model/journal_state.h"

// The domains, budgets and timers that the core is given when it is configured or reconfigured.
namespace mb::core {

// One domain of a DesiredConfig.
struct DesiredDomain {
  DomainChange settings;  // A setting that is left out takes its default.
  bool frozen = false;
};

// The whole configuration that an operator wants, for Broker::Reconfigure to put in force at once.
// Only the end state must be valid, so a guarantee can move from one domain to another. Jobs whose
// guarantees no longer fit lose them.
//
// `default` and the parents of a listed domain always belong to the configuration. Any other domain
// that is not a job is removed, or retired if it is in use: it loses its guarantee, keeps its other
// settings, takes no new process, and ends with its last client and shared buffer.
struct DesiredConfig {
  std::vector<Bytes> budgets;  // By device.
  Timing timing;
  std::optional<PerUser> per_user;
  SpillSettings spill;
  std::map<std::string, DesiredDomain> domains;
};

// Whether a domain of this name is a user's own, given that PerUser is configured.
inline bool HasPersonalName(const std::string& name) { return ParentName(name) == "users"; }

}  // namespace mb::core
