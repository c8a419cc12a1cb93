#include "daemon/server/config/domain_loader.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/base/log.h"
#include "daemon/core/model/access.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::server {
namespace {

// Says where the domains in force are not what the configuration file alone would give.
void LogDifferences(const state::PersistentDomains& domains) {
  for (const std::string& line : domains.baseline().file().dormant_budgets) LogWarning(line);
  const std::vector<std::string> removed = domains.Removed();
  std::set<std::string> overridden(removed.begin(), removed.end());
  for (const core::DomainInfo& domain : domains.broker().ListDomains()) {
    const state::DomainNotes notes = domains.NotesOn(domain);
    if (!notes.overrides.empty()) overridden.insert(domain.name);
    for (const auto& [key, value, reason] : notes.dormant) {
      LogWarning(absl::StrFormat("in domain %s, %s = %s is dormant: %s", Quote(domain.name), key,
                                 Quote(value), reason));
    }
    if (const std::string line = ExplainIfClosedByQuota(domain); !line.empty()) LogWarning(line);
    if (notes.former_parent) {
      LogWarning(absl::StrFormat(
          "%s is no longer in the configuration, and keeps its max, devices and lists for the "
          "domains below it; to lift them, put it back with only its name",
          Quote(domain.name)));
    }
  }
  if (overridden.empty()) return;
  LogInfo("changes made by `membroker domain` override the configuration of " +
          absl::StrJoin(overridden, ", "));
}

void LogUnstored(const absl::Status& stored) {
  if (!stored.ok()) LogError(absl::StrCat("the domains cannot be stored: ", stored.message()));
}

}  // namespace

std::string ExplainIfClosedByQuota(const core::DomainInfo& domain) {
  const bool by_design = domain.settings.restricted || domain.name == core::kDefaultDomain ||
                         domain.name == core::kUsersDomain;
  if (domain.admits != core::Admits::kOperators || by_design) return "";
  return absl::StrFormat(
      "only operators may join %s, since it would void the quotas of [per_user]; give it a max, "
      "users or groups",
      Quote(domain.name));
}

absl::Status LoadDomains(state::StateStore& store, state::PersistentDomains& domains) {
  MB_RETURN_IF_ERROR(store.Load());
  MB_RETURN_IF_ERROR(domains.Start());
  LogDifferences(domains);
  store.Sync(LogUnstored);
  return absl::OkStatus();
}

void ReapplyAfterRestore(state::PersistentDomains& domains) {
  if (const absl::Status settled = domains.Reapply(); !settled.ok()) {
    LogWarning(absl::StrCat("restored domains keep their old settings until the next reload: ",
                            settled.message()));
  }
  LogOutrankedJobs(domains);
}

void LogReloadOutcome(const absl::Status& outcome, state::StateStore& store,
                      state::PersistentDomains& domains) {
  if (outcome.ok()) LogDifferences(domains);
  LogOutrankedJobs(domains);
  store.Sync([outcome](const absl::Status& stored) {
    LogUnstored(stored);
    if (outcome.ok()) return LogInfo("reloaded the configuration");
    LogError(absl::StrCat("the configuration was not reloaded, and nothing has changed: ",
                          outcome.message()));
  });
}

std::vector<std::string> LogOutrankedJobs(state::PersistentDomains& domains) {
  std::vector<std::string> jobs = domains.TakeOutrankedJobs();
  for (const std::string& job : jobs) {
    LogWarning(absl::StrFormat("the job %s goes on without its guarantee, which no longer fits",
                               Quote(job)));
  }
  return jobs;
}

}  // namespace mb::server
