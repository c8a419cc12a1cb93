#include "daemon/state/persistent_domains.h"

#include <utility>

#include "common/base/status_macros.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::state {
namespace {

bool IsPersistent(const core::DomainInfo& domain) { return !domain.job && !domain.retired; }

}  // namespace

absl::Status PersistentDomains::Start() {
  if (baseline_.file().blank && store_.state().configuration_has_limits) {
    return absl::InvalidArgumentError(
        "there is no --config, or its file is empty, but the last configuration had limits; give "
        "that file, or one with only `version = 1` to drop every setting");
  }
  return Apply(baseline_, baseline_.Reconcile(store_.state().domains), MayBeDormant::kAny);
}

absl::Status PersistentDomains::Reload(ConfigBaseline baseline) {
  MB_RETURN_IF_ERROR(Apply(baseline, baseline.Reconcile(store_.state().domains)));
  baseline_ = std::move(baseline);
  return absl::OkStatus();
}

absl::StatusOr<core::DomainInfo> PersistentDomains::Set(const std::string& name,
                                                        const core::DomainChange& change) {
  MB_RETURN_IF_ERROR(core::CheckDomainName(name));
  std::vector<std::string> recreated;
  for (std::string level = name; !level.empty(); level = core::ParentName(level)) {
    if (WasRemoved(level)) recreated.push_back(level);
  }
  const auto is_retired = [this](const std::string& level) {
    const absl::StatusOr<core::DomainInfo> found = broker_.FindDomain(level);
    return found.ok() && found->retired;
  };
  // A retired parent comes back only if it is set by its own name.
  if (is_retired(name) && !is_retired(core::ParentName(name))) recreated.push_back(name);
  absl::StatusOr<core::DomainInfo> domain =
      recreated.empty() ? broker_.SetDomain(name, change) : Recreate(recreated, name, change);
  if (!domain.ok() || !IsPersistent(*domain)) return domain;
  Put(name, WithChange(RecordOf(name), change));
  if (change.min) dormant_.erase(name);
  if (dormant_.empty()) return domain;
  // The change may have made room for a dormant guarantee.
  MB_RETURN_IF_ERROR(Reapply());
  return broker_.FindDomain(name);
}

// A domain that was removed comes back with the configuration's settings, as the next start would
// have it. One that was retired keeps its restrictions.
absl::StatusOr<core::DomainInfo> PersistentDomains::Recreate(const std::vector<std::string>& levels,
                                                             const std::string& name,
                                                             const core::DomainChange& change) {
  StoredDomains stored = store_.state().domains;
  for (const std::string& level : levels) stored.erase(level);
  StoredDomain record = RecordOf(name);
  if (const auto present = broker_.FindDomain(name); present.ok() && present->retired) {
    record.changed.merge(RestrictionsOf(present->settings, baseline_.uuids()));
  }
  stored[name] = WithChange(std::move(record), change);
  MB_RETURN_IF_ERROR(Apply(baseline_, baseline_.Reconcile(stored)));
  return broker_.FindDomain(name);
}

StoredDomain PersistentDomains::WithChange(StoredDomain record,
                                           const core::DomainChange& change) const {
  SettingValues values = ToValues(change, baseline_.uuids());
  values.merge(record.changed);
  record.changed = std::move(values);
  return record;
}

absl::Status PersistentDomains::Remove(const std::string& name) {
  MB_ASSIGN_OR_RETURN(const core::DomainInfo domain, broker_.FindDomain(name));
  MB_RETURN_IF_ERROR(broker_.RemoveDomain(name));
  if (!IsPersistent(domain)) return absl::OkStatus();
  if (baseline_.Has(name)) {
    Put(name, StoredDomain{.configured = baseline_.EntryOf(name), .removed = true});
  } else {
    Put(name, std::nullopt);
  }
  // The parent stays, although nothing may name it now.
  const std::string parent = core::ParentName(name);
  if (!parent.empty() && !baseline_.Has(parent)) Put(parent, RecordOf(parent));
  // A former parent goes with its last child, and a dormant guarantee may fit now.
  const bool has_effects = baseline_.IsFormerParent(parent, RecordOf(parent)) || !dormant_.empty();
  return has_effects ? Reapply() : absl::OkStatus();
}

absl::Status PersistentDomains::Freeze(const std::string& name, bool frozen) {
  MB_ASSIGN_OR_RETURN(const core::DomainInfo domain, broker_.FindDomain(name));
  MB_RETURN_IF_ERROR(broker_.FreezeDomain(name, frozen));
  if (!IsPersistent(domain)) return absl::OkStatus();
  StoredDomain record = RecordOf(name);
  record.frozen = frozen;
  Put(name, std::move(record));
  return absl::OkStatus();
}

std::vector<std::string> PersistentDomains::Removed() const {
  std::vector<std::string> names;
  for (const auto& [name, domain] : store_.state().domains) {
    if (domain.removed && domain.configured) names.push_back(name);
  }
  return names;
}

absl::Status PersistentDomains::Apply(const ConfigBaseline& baseline, const StoredDomains& stored,
                                      MayBeDormant may_be_dormant) {
  std::vector<std::string> present;
  for (core::DomainInfo& domain : broker_.ListDomains()) {
    if (!domain.job) present.push_back(std::move(domain.name));
  }
  MB_ASSIGN_OR_RETURN(core::DesiredConfig desired, baseline.WithChanges(stored, present));
  DormantGuarantees dormant = FitGuarantees(desired, baseline, stored, may_be_dormant);
  MB_RETURN_IF_ERROR(broker_.Reconfigure(desired));
  dormant_ = std::move(dormant);
  const bool has_limits = baseline.file().has_limits;
  if (stored != store_.state().domains || has_limits != store_.state().configuration_has_limits) {
    store_.Change([stored, has_limits](StoredState& state) {
      state.domains = stored;
      state.configuration_has_limits = has_limits;
    });
  }
  return absl::OkStatus();
}

DormantGuarantees PersistentDomains::FitGuarantees(core::DesiredConfig& desired,
                                                   const ConfigBaseline& baseline,
                                                   const StoredDomains& stored,
                                                   MayBeDormant may_be_dormant) const {
  // The configuration's guarantees come first, then changes to them, and then the other changes.
  std::vector<WantedGuarantee> wanted;
  std::vector<WantedGuarantee> changed;
  std::vector<WantedGuarantee> added;
  std::vector<WantedGuarantee> overridden;
  for (auto& [name, domain] : desired.domains) {
    const SizeSpec min = domain.settings.min.value_or(SizeSpec());
    const auto dormant = dormant_.find(name);
    const bool is_dormant = dormant != dormant_.end() && dormant->second.min == min;
    if (min == SizeSpec() || (may_be_dormant == MayBeDormant::kDormantOnes && !is_dormant))
      continue;
    domain.settings.min.reset();

    const auto record = stored.find(name);
    if (record == stored.end() || !record->second.changed.contains(kMinKey)) {
      wanted.push_back({name, min});
    } else if (const std::optional<SizeSpec> configured = baseline.MinOf(name)) {
      changed.push_back({name, min});
      overridden.push_back({name, *configured});
    } else {
      added.push_back({name, min});
    }
  }
  wanted.insert(wanted.end(), changed.begin(), changed.end());
  DormantGuarantees dormant = AddGuaranteesThatFit(broker_, desired, wanted);
  // While a change is dormant, the domain has the configuration's guarantee, if that fits.
  std::erase_if(overridden, [&](const auto& each) { return !dormant.contains(each.domain); });
  AddGuaranteesThatFit(broker_, desired, overridden);
  dormant.merge(AddGuaranteesThatFit(broker_, desired, added));
  return dormant;
}

bool PersistentDomains::WasRemoved(const std::string& name) const {
  const auto found = store_.state().domains.find(name);
  return found != store_.state().domains.end() && found->second.removed;
}

StoredDomain PersistentDomains::RecordOf(const std::string& name) const {
  const auto found = store_.state().domains.find(name);
  if (found != store_.state().domains.end() && !found->second.removed) return found->second;
  return {.configured = baseline_.EntryOf(name)};
}

void PersistentDomains::Put(const std::string& name, std::optional<StoredDomain> record) {
  store_.Change([name, record = std::move(record)](StoredState& state) {
    if (record) {
      state.domains[name] = *record;
    } else {
      state.domains.erase(name);
    }
  });
}

}  // namespace mb::state
