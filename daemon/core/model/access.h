#pragma once

#include <string>

#include "absl/status/status.h"
#include "daemon/core/api/reports.h"
#include "daemon/core/model/core_state.h"

// Access control: who may use a domain, and what their jobs may ask for. Each Check function
// returns OK, or PermissionDenied with a remedy. docs/configuration.md has the rules.
namespace mb::core {

// The parent of the users' own domains.
inline constexpr const char* kUsersDomain = "users";

// The name of the peer's own domain. That is `users/NAME`, unless the uid already has a domain
// under another name: a failed look-up or a renamed account must not give a user a second quota.
// `users` is the domain kUsersDomain, or null if that does not exist yet.
std::string PersonalDomain(const Domain* users, const Peer& peer);
// Whether users have domains of their own, and `domain` is one of those.
bool IsPersonal(const CoreState& state, const Domain& domain);

Admits WhoMayJoin(const CoreState& state, const Domain& domain);

// Checks that a peer who came through a listener names the listener's domain or one below it. The
// domain called `name` need not exist.
absl::Status CheckWithinListener(const std::string& name, const Peer& peer);

// Why a peer wants access to a domain. Others may not join a user's own domain, but they may open
// the buffers that were made public in it.
enum class AccessPurpose { kJoin, kOpenPublicBuffer };

// Checks that the user and group lists of `domain` and its ancestors admit `peer`.
absl::Status CheckAccess(const CoreState& state, const Domain& domain, const Peer& peer,
                         AccessPurpose purpose = AccessPurpose::kJoin);

// As CheckAccess, and also checks that being charged in `domain` would not get the peer around its
// per-user quota.
absl::Status CheckMayJoin(const CoreState& state, const Domain& domain, const Peer& peer);

// Of the domains that have `as_default`, list `peer` and admit it, the one that it joins when it
// names none, or null. A domain that lists the user comes before one that lists only a group of
// theirs. After that the deepest comes first, and then the first by name.
Domain* FindListedDefault(const CoreState& state, const Peer& peer);

// The highest priority that `peer`, unless an operator, may give to `job`.
int32_t HighestPriorityFor(const CoreState& state, const Domain& job, const Peer& peer);

// Checks that `peer` may have the priority and the guarantee of `job`, which it is making.
absl::Status CheckAllowance(const CoreState& state, const Domain& job, const Peer& peer);

// Whether a reader may see the command, the report and the records of the user `uid` in `domain`.
bool MaySeeDetails(const Peer& reader, uint32_t uid, const std::string& domain);

}  // namespace mb::core
