#include "daemon/state/guarantee_fit.h"

#include <utility>

namespace mb::state {

// A plan is costly to check, and few guarantees fail. So this tries them all, and then each half.
DormantGuarantees AddGuaranteesThatFit(const core::Broker& broker, core::Plan& plan,
                                       std::span<const WantedGuarantee> wanted) {
  if (wanted.empty()) return {};
  core::Plan trial = plan;
  for (const WantedGuarantee& each : wanted) trial.domains.at(each.domain).settings.min = each.min;
  const absl::Status status = broker.CheckPlan(trial);
  if (status.ok()) {
    plan = std::move(trial);
    return {};
  }
  if (wanted.size() == 1) {
    return {{wanted.front().domain, {wanted.front().min, std::string(status.message())}}};
  }
  const size_t half = wanted.size() / 2;
  DormantGuarantees dormant = AddGuaranteesThatFit(broker, plan, wanted.first(half));
  dormant.merge(AddGuaranteesThatFit(broker, plan, wanted.subspan(half)));
  return dormant;
}

}  // namespace mb::state
