#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/plan.h"
#include "daemon/state/stored_state.h"

namespace mb::state {

// What the configuration says, and how the changes made at run time combine with it. The rule is
// that a change holds until the configuration's own value for that key changes. The removal of a
// configured domain holds until any of its keys does.
// Threads: any; it never changes.
class Baseline {
 public:
  // `uuids` are the daemon's devices. `plan` must hold on them by itself.
  Baseline(core::Plan plan, std::vector<std::string> uuids);

  const std::vector<std::string>& uuids() const { return uuids_; }
  const std::vector<Bytes>& budgets() const { return plan_.budgets; }
  // The configuration has the domain, if only as a parent.
  bool Has(const std::string& name) const { return names_.contains(name); }
  // Its entry in the configuration.
  std::optional<Values> EntryOf(const std::string& name) const;

  // The part of `stored` that the rule leaves in force.
  StoredDomains Reconcile(const StoredDomains& stored) const;
  // The configuration under changes that were reconciled with it. Users' own domains are made on
  // demand, so it keeps those that are `present`.
  absl::StatusOr<core::Plan> With(const StoredDomains& stored,
                                  const std::vector<std::string>& present) const;

 private:
  bool IsUsersOwn(const std::string& name) const;

  core::Plan plan_;
  std::vector<std::string> uuids_;
  std::set<std::string> names_;
};

}  // namespace mb::state
