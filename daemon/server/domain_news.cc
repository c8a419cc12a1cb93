#include "daemon/server/domain_news.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/status_macros.h"
#include "daemon/server/log.h"

namespace mb::server {
namespace {

void LogOverrides(const state::DomainKeeper& domains) {
  const std::vector<std::string> names = domains.Overridden();
  if (names.empty()) return;
  LogInfo("changes made by `membroker domain` override the configuration of " +
          absl::StrJoin(names, ", "));
}

void LogUnstored(const absl::Status& stored) {
  if (!stored.ok()) LogError(absl::StrCat("the domains cannot be stored: ", stored.message()));
}

}  // namespace

absl::Status StartDomains(state::Store& store, state::DomainKeeper& domains) {
  if (const absl::Status loaded = store.Load(); !loaded.ok()) {
    LogError(absl::StrCat("starting without the stored domains: ", loaded.message()));
  }
  MB_ASSIGN_OR_RETURN(const std::vector<std::string> dropped, domains.Start());
  for (const std::string& line : dropped) LogWarning(line);
  LogOverrides(domains);
  store.Sync(LogUnstored);
  return absl::OkStatus();
}

void SettleRestoredDomains(state::DomainKeeper& domains) {
  if (const absl::Status settled = domains.Reapply(); !settled.ok()) {
    LogWarning(absl::StrCat("restored domains keep their old settings until the next reload: ",
                            settled.message()));
  }
}

void ReportReload(const absl::Status& outcome, state::Store& store,
                  const state::DomainKeeper& domains) {
  if (outcome.ok()) LogOverrides(domains);
  store.Sync([outcome](const absl::Status& stored) {
    LogUnstored(stored);
    if (outcome.ok()) return LogInfo("reloaded the configuration");
    LogError(absl::StrCat("the configuration was not reloaded, and nothing has changed: ",
                          outcome.message()));
  });
}

}  // namespace mb::server
