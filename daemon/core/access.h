#pragma once

#include <string>

#include "absl/status/status.h"
#include "daemon/core/reports.h"
#include "daemon/core/state.h"

// Who may use a domain, and what their jobs may ask for. docs/access.md states the rules.
namespace mb::core {

// The parent of the users' own domains.
inline constexpr const char* kUsersDomain = "users";

// The name of the peer's own domain below `users`, which is null until it exists. That is
// `users/NAME`, unless the uid already has one under another name: a look-up that fails or a
// renamed account must not give a user a second quota.
std::string PersonalDomain(const Domain* users, const Peer& peer);
// Whether users have domains of their own, and `domain` is one of those.
bool IsPersonal(const World& world, const Domain& domain);

Admits WhoMayJoin(const World& world, const Domain& domain);

// That the domain called `name`, which need not exist, is not beyond the peer's listener.
absl::Status CheckReach(const std::string& name, const Peer& peer);

// A user's own domain keeps others from its quota, but not from the buffers that they made public.
enum class Purpose { kJoin, kOpenPublicBuffer };

// That the lists of `domain` and its ancestors admit `peer`.
absl::Status CheckAccess(const World& world, const Domain& domain, const Peer& peer,
                         Purpose purpose = Purpose::kJoin);

// That it may also be charged there, which must not void its quota.
absl::Status CheckMayJoin(const World& world, const Domain& domain, const Peer& peer);

// That `peer` may have the priority and the guarantee of `job`, which it is making.
absl::Status CheckAllowance(const World& world, const Domain& job, const Peer& peer);

// Whether a reader may see the command, the report and the records of the user `uid` in `domain`.
bool MaySeeDetails(const Peer& reader, uint32_t uid, const std::string& domain);

}  // namespace mb::core
