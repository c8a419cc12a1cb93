#pragma once

#include <map>
#include <span>
#include <string>

#include "daemon/core/broker.h"
#include "daemon/core/domains/desired_config.h"

// Finds out which of several domains' guarantees (`min`) fit on the devices together. One that does
// not fit is dormant: it stays stored, but is not in force.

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

// Gives the domains of `desired` those of the `wanted` guarantees that fit, earlier ones first, and
// returns the others by domain. `broker` only checks, and does not change.
DormantGuarantees AddGuaranteesThatFit(const core::Broker& broker, core::DesiredConfig& desired,
                                       std::span<const WantedGuarantee> wanted);

}  // namespace mb::state
