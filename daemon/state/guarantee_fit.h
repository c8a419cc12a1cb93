#pragma once

#include <map>
#include <span>
#include <string>

#include "daemon/core/broker.h"
#include "daemon/core/plan.h"

namespace mb::state {

struct WantedGuarantee {
  std::string domain;
  SizeSpec min;
};

struct DormantGuarantee {
  SizeSpec min;
  std::string reason;
};

using DormantGuarantees = std::map<std::string, DormantGuarantee>;

// Gives the domains of `plan` those of the `wanted` guarantees that fit, earlier ones first, and
// returns the others by domain. `broker` only judges, and does not change.
DormantGuarantees AddGuaranteesThatFit(const core::Broker& broker, core::Plan& plan,
                                       std::span<const WantedGuarantee> wanted);

}  // namespace mb::state
