#pragma once

#include <string>
#include <vector>

#include "daemon/state/persistent_domains.h"

// Sets up the domains from the configuration and the stored changes, at the start and after a
// reload, and logs where they differ from the configuration file.
// Threads: only the event loop's.
namespace mb::server {

// Returns a warning if users may not join `domain` because it has no cap and no list of users, and
// so would void the [per_user] quotas. Otherwise returns an empty string.
std::string ExplainIfClosedByQuota(const core::DomainInfo& domain);

// Loads the store, and makes the domains. A store that cannot be used is an error, because the
// daemon would serve without the limits in it.
absl::Status LoadDomains(state::StateStore& store, state::PersistentDomains& domains);

// Applies the configuration again after a restore, since the journal brings back the domains that
// were there, whatever the configuration says now.
void ReapplyAfterRestore(state::PersistentDomains& domains);

// Syncs the store, and then logs whether the reload succeeded.
void LogReloadOutcome(const absl::Status& outcome, state::StateStore& store,
                      state::PersistentDomains& domains);

// Logs and returns the jobs that have lost their guarantee since the last call, because a domain's
// guarantee needed the room.
std::vector<std::string> LogOutrankedJobs(state::PersistentDomains& domains);

}  // namespace mb::server
