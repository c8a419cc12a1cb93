#pragma once

#include <string>
#include <vector>

#include "daemon/state/domain_keeper.h"

// What the log says about the stored domains, at the start and after a reload.
// Threads: the loop's.
namespace mb::server {

// Says that users may not join `domain` because it has no cap and no list. Otherwise it is empty.
std::string ExplainIfClosedByQuota(const core::DomainInfo& domain);

// Loads the store, and makes the domains. A store that cannot be used is an error, because the
// daemon would serve without the limits in it.
absl::Status StartDomains(state::Store& store, state::DomainKeeper& domains);

// The journal brings back the domains that were there, whatever the configuration says now.
void SettleRestoredDomains(state::DomainKeeper& domains);

void ReportReload(const absl::Status& outcome, state::Store& store, state::DomainKeeper& domains);

// Logs the jobs that have lost their guarantee to a domain's since the last call, and returns them.
std::vector<std::string> LogOutrankedJobs(state::DomainKeeper& domains);

}  // namespace mb::server
