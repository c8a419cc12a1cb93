#include "daemon/state/domain_keeper.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "daemon/core/domain_rules.h"

namespace mb::state {
namespace {

bool Lasts(const core::DomainInfo& domain) { return !domain.job && !domain.retired; }

}  // namespace

absl::StatusOr<std::vector<std::string>> DomainKeeper::Start() {
  StoredDomains stored = baseline_.Reconcile(store_.state().domains);
  if (Apply(baseline_, stored).ok()) return std::vector<std::string>();
  std::vector<std::string> dropped = DropMisfits(stored);
  MB_RETURN_IF_ERROR(Apply(baseline_, stored));
  return dropped;
}

absl::Status DomainKeeper::Reload(Baseline baseline) {
  MB_RETURN_IF_ERROR(Apply(baseline, baseline.Reconcile(store_.state().domains)));
  baseline_ = std::move(baseline);
  return absl::OkStatus();
}

absl::StatusOr<core::DomainInfo> DomainKeeper::Set(const std::string& name,
                                                   const core::DomainChange& change) {
  MB_RETURN_IF_ERROR(core::CheckDomainName(name));
  std::vector<std::string> revived;
  for (std::string level = name; !level.empty(); level = core::ParentName(level)) {
    if (WasRemoved(level)) revived.push_back(level);
  }
  const auto is_retired = [this](const std::string& level) {
    const absl::StatusOr<core::DomainInfo> found = broker_.FindDomain(level);
    return found.ok() && found->retired;
  };
  // A retired parent must not come back unnamed, since it would lose its cap and its lists.
  if (is_retired(name) && !is_retired(core::ParentName(name))) revived.push_back(name);
  absl::StatusOr<core::DomainInfo> domain =
      revived.empty() ? broker_.SetDomain(name, change) : Revive(revived, name, change);
  if (!domain.ok() || !Lasts(*domain)) return domain;
  Put(name, Changed(RecordOf(name), change));
  return domain;
}

// A domain that was removed or retired comes back with the configuration's settings, if any, as the
// next start would have it.
absl::StatusOr<core::DomainInfo> DomainKeeper::Revive(const std::vector<std::string>& levels,
                                                      const std::string& name,
                                                      const core::DomainChange& change) {
  StoredDomains stored = store_.state().domains;
  for (const std::string& level : levels) stored.erase(level);
  stored[name] = Changed(RecordOf(name), change);
  MB_RETURN_IF_ERROR(Apply(baseline_, stored));
  return broker_.FindDomain(name);
}

StoredDomain DomainKeeper::Changed(StoredDomain record, const core::DomainChange& change) const {
  Values values = ToValues(change, baseline_.uuids());
  values.merge(record.changed);
  record.changed = std::move(values);
  return record;
}

absl::Status DomainKeeper::Remove(const std::string& name) {
  MB_ASSIGN_OR_RETURN(const core::DomainInfo domain, broker_.FindDomain(name));
  MB_RETURN_IF_ERROR(broker_.RemoveDomain(name));
  if (!Lasts(domain)) return absl::OkStatus();
  if (baseline_.Has(name)) {
    Put(name, StoredDomain{.configured = baseline_.EntryOf(name), .removed = true});
  } else {
    Put(name, std::nullopt);
  }
  // The parent stays, although nothing may name it now.
  const std::string parent = core::ParentName(name);
  if (!parent.empty() && !baseline_.Has(parent)) Put(parent, RecordOf(parent));
  return absl::OkStatus();
}

absl::Status DomainKeeper::Freeze(const std::string& name, bool frozen) {
  MB_ASSIGN_OR_RETURN(const core::DomainInfo domain, broker_.FindDomain(name));
  MB_RETURN_IF_ERROR(broker_.FreezeDomain(name, frozen));
  if (!Lasts(domain)) return absl::OkStatus();
  StoredDomain record = RecordOf(name);
  record.frozen = frozen;
  Put(name, std::move(record));
  return absl::OkStatus();
}

std::vector<std::string> DomainKeeper::Overridden() const {
  std::vector<std::string> names;
  for (const auto& [name, domain] : store_.state().domains) {
    if (!domain.configured) continue;
    const bool same = std::includes(domain.configured->begin(), domain.configured->end(),
                                    domain.changed.begin(), domain.changed.end());
    if (domain.removed || !same) names.push_back(name);
  }
  return names;
}

absl::Status DomainKeeper::Apply(const Baseline& baseline, const StoredDomains& stored) {
  std::vector<std::string> present;
  for (core::DomainInfo& domain : broker_.ListDomains()) {
    if (!domain.job) present.push_back(std::move(domain.name));
  }
  MB_ASSIGN_OR_RETURN(const core::Plan plan, baseline.With(stored, present));
  MB_RETURN_IF_ERROR(broker_.Reconfigure(plan));
  if (stored != store_.state().domains) {
    store_.Change([stored](StoredState& state) { state.domains = stored; });
  }
  return absl::OkStatus();
}

// Starts from the configuration alone, and lets the core judge the changes one at a time.
std::vector<std::string> DomainKeeper::DropMisfits(StoredDomains& stored) {
  std::map<std::string, Values> untried;
  for (auto& [name, domain] : stored) untried[name] = std::exchange(domain.changed, {});
  const absl::StatusOr<core::Plan> bare = baseline_.With(stored, {});
  if (const absl::Status made = bare.ok() ? broker_.Reconfigure(*bare) : bare.status();
      !made.ok()) {
    stored.clear();
    return {absl::StrFormat("every stored domain is dropped: %s", made.message())};
  }

  // One change may need the room that a later one makes.
  std::vector<std::string> dropped;
  for (bool progress = true; std::exchange(progress, false);) {
    dropped.clear();
    for (auto& [name, values] : untried) {
      Values& accepted = stored[name].changed;
      if (!values.empty() && TrySet(name, values).ok()) {
        accepted.merge(values);
        progress = true;
      }
      for (const auto& [key, value] : Values(values)) {
        const absl::Status status = TrySet(name, {{key, value}});
        if (status.ok()) {
          accepted.insert(values.extract(key));
          progress = true;
        } else {
          dropped.push_back(absl::StrFormat("the stored %s of domain %s, %s, is dropped: %s", key,
                                            Quote(name), Quote(value), status.message()));
        }
      }
    }
  }
  return dropped;
}

absl::Status DomainKeeper::TrySet(const std::string& name, const Values& values) {
  MB_ASSIGN_OR_RETURN(const core::DomainChange change, FromValues(values, baseline_.uuids()));
  return broker_.SetDomain(name, change).status();
}

bool DomainKeeper::WasRemoved(const std::string& name) const {
  const auto found = store_.state().domains.find(name);
  return found != store_.state().domains.end() && found->second.removed;
}

StoredDomain DomainKeeper::RecordOf(const std::string& name) const {
  const auto found = store_.state().domains.find(name);
  if (found != store_.state().domains.end() && !found->second.removed) return found->second;
  return {.configured = baseline_.EntryOf(name)};
}

void DomainKeeper::Put(const std::string& name, std::optional<StoredDomain> record) {
  store_.Change([name, record = std::move(record)](StoredState& state) {
    if (record) {
      state.domains[name] = *record;
    } else {
      state.domains.erase(name);
    }
  });
}

}  // namespace mb::state
