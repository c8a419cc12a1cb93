#include "daemon/state/guarantee_fit.h"

#include <utility>

namespace mb::state {

// A check is costly, and few guarantees fail. So this tries them all, and then each half.
DormantGuarantees AddGuaranteesThatFit(const core::Broker& broker, core::DesiredConfig& desired,
                                       std::span<const WantedGuarantee> wanted) {
  if (wanted.empty()) return {};
  core::DesiredConfig candidate = desired;
  for (const WantedGuarantee& each : wanted)
    candidate.domains.at(each.domain).settings.min = each.min;
  const absl::Status status = broker.CheckConfig(candidate);
  if (status.ok()) {
    desired = std::move(candidate);
    return {};
  }
  if (wanted.size() == 1) {
    return {{wanted.front().domain, {wanted.front().min, std::string(status.message())}}};
  }
  const size_t half = wanted.size() / 2;
  DormantGuarantees dormant = AddGuaranteesThatFit(broker, desired, wanted.first(half));
  dormant.merge(AddGuaranteesThatFit(broker, desired, wanted.subspan(half)));
  return dormant;
}

}  // namespace mb::state
