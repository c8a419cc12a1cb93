#pragma once

#include <string>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/state/baseline.h"
#include "daemon/state/store.h"

namespace mb::state {

// Keeps the core's domains equal to the configuration under the stored changes. Its methods change
// the store; the caller syncs that.
// Ownership: borrows the core and the store.
// Threads: the core's.
class DomainKeeper {
 public:
  DomainKeeper(core::Broker& broker, Store& store, Baseline baseline)
      : broker_(broker), store_(store), baseline_(std::move(baseline)) {}

  // Makes the domains of a new core. A daemon must start, so a stored change that can no longer
  // hold is dropped. Returns a line about each of those.
  absl::StatusOr<std::vector<std::string>> Start();
  // Puts another configuration in force, or changes nothing.
  absl::Status Reload(Baseline baseline);
  // Puts this one in force again, over the domains that a restart has brought back.
  absl::Status Reapply() { return Apply(baseline_, store_.state().domains); }

  // As in core::Broker. Changes to jobs and retired domains end with them, and are not stored.
  absl::StatusOr<core::DomainInfo> Set(const std::string& name, const core::DomainChange& change);
  absl::Status Remove(const std::string& name);
  absl::Status Freeze(const std::string& name, bool frozen);

  const Baseline& baseline() const { return baseline_; }
  // The configured domains that differ from the configuration.
  std::vector<std::string> Overridden() const;

 private:
  absl::Status Apply(const Baseline& baseline, const StoredDomains& stored);
  absl::StatusOr<core::DomainInfo> Revive(const std::vector<std::string>& levels,
                                          const std::string& name,
                                          const core::DomainChange& change);
  StoredDomain Changed(StoredDomain record, const core::DomainChange& change) const;
  std::vector<std::string> DropMisfits(StoredDomains& stored);
  absl::Status TrySet(const std::string& name, const Values& values);
  bool WasRemoved(const std::string& name) const;
  StoredDomain RecordOf(const std::string& name) const;
  void Put(const std::string& name, std::optional<StoredDomain> record);

  core::Broker& broker_;
  Store& store_;
  Baseline baseline_;
};

}  // namespace mb::state
