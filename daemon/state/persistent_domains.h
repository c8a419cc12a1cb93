#pragma once

#include <string>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/state/config_baseline.h"
#include "daemon/state/domain_notes.h"
#include "daemon/state/guarantee_fit.h"
#include "daemon/state/state_store.h"

namespace mb::state {

// Changes the core's domains in such a way that the changes survive a restart. It keeps the domains
// equal to the configuration plus the stored changes. Its methods change the StateStore; the caller
// syncs that.
//
// At a start, the configuration and the stored changes may no longer fit together. Caps, lists and
// devices then stay in force, and the guarantees that do not fit are dormant: they stay stored, and
// return once there is room.
// Ownership: borrows the core and the store.
// Threads: only the core's.
class PersistentDomains {
 public:
  PersistentDomains(core::Broker& broker, StateStore& store, ConfigBaseline baseline)
      : broker_(broker), store_(store), baseline_(std::move(baseline)) {}

  // Makes the domains of a new core. It refuses a blank configuration that follows one with limits.
  absl::Status Start();
  // Puts another configuration in force, or changes nothing.
  absl::Status Reload(ConfigBaseline baseline);
  // Puts the present configuration in force again, over the domains that a restart has brought
  // back.
  absl::Status Reapply() { return Apply(baseline_, baseline_.Reconcile(store_.state().domains)); }

  // These three call the core's SetDomain(), RemoveDomain() and FreezeDomain(), and store the
  // change. Changes to jobs and retired domains end with them, and are not stored.
  absl::StatusOr<core::DomainInfo> Set(const std::string& name, const core::DomainChange& change);
  absl::Status Remove(const std::string& name);
  absl::Status Freeze(const std::string& name, bool frozen);

  const ConfigBaseline& baseline() const { return baseline_; }
  DomainNotes NotesOn(const core::DomainInfo& domain) const {
    return state::NotesOn(domain, baseline_, store_.state().domains, dormant_);
  }
  // The domains of the configuration that an operator has removed.
  std::vector<std::string> Removed() const;
  const core::Broker& broker() const { return broker_; }
  std::vector<std::string> TakeOutrankedJobs() { return broker_.TakeOutrankedJobs(); }

 private:
  // Which guarantees may be left dormant, rather than fail the whole change.
  enum class MayBeDormant { kDormantOnes, kAny };

  absl::Status Apply(const ConfigBaseline& baseline, const StoredDomains& stored,
                     MayBeDormant may_be_dormant = MayBeDormant::kDormantOnes);
  // Leaves in `desired` the guarantees that must hold or that fit, and returns the others.
  DormantGuarantees FitGuarantees(core::DesiredConfig& desired, const ConfigBaseline& baseline,
                                  const StoredDomains& stored, MayBeDormant may_be_dormant) const;
  absl::StatusOr<core::DomainInfo> Recreate(const std::vector<std::string>& levels,
                                            const std::string& name,
                                            const core::DomainChange& change);
  StoredDomain WithChange(StoredDomain record, const core::DomainChange& change) const;
  bool WasRemoved(const std::string& name) const;
  StoredDomain RecordOf(const std::string& name) const;
  void Put(const std::string& name, std::optional<StoredDomain> record);

  core::Broker& broker_;
  StateStore& store_;
  ConfigBaseline baseline_;
  DormantGuarantees dormant_;
};

}  // namespace mb::state
