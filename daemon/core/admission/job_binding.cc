#include "daemon/core/admission/job_binding.h"

namespace mb::core {
namespace {

Bytes MinOf(const CoreState& state, const Domain& job, DeviceIndex device) {
  if (!job.per_device[device].allowed) return {};
  return job.settings.min.Resolve(state.devices[device].spec.total);
}

}  // namespace

Domain* OutermostUnboundJob(const ClientDeviceState& client_device) {
  Domain* outermost = nullptr;
  for (Domain* level = client_device.client->domain; level->job; level = level->parent) {
    if (!level->per_device[client_device.device].bound) outermost = level;
  }
  return outermost;
}

Bytes SizeToBind(const CoreState& state, const Domain& job, DeviceIndex device) {
  return MinOf(state, job, device) - job.per_device[device].account.claim();
}

LimitDeficit FindDeficitToBind(const CoreState& state, Domain& job, DeviceIndex device) {
  Account& account = job.per_device[device].account;
  Bytes rise = SizeToBind(state, job, device);
  if (const LimitDeficit deficit = FindDeficit(account, rise); deficit.limit != nullptr)
    return deficit;
  for (const Account* level = &account; level->parent() != nullptr; level = level->parent()) {
    rise -= level->claim() - level->inner_claims();
  }
  if (rise.zero() || account.clients() > 0) return {};
  const DeviceAccount& root = state.devices[device].account;
  const Bytes shortfall =
      root.inner_claims() + rise + root.room_for_contexts_and_newcomer() - root.usable();
  return shortfall.zero() ? LimitDeficit{} : LimitDeficit{&RootOf(account), shortfall};
}

void Bind(CoreState& state, Domain& job, DeviceIndex device) {
  DomainDeviceState& domain_device = job.per_device[device];
  if (domain_device.bound) return;
  domain_device.bound = true;
  state.changes.domains.push_back(job.name);
  Account& account = domain_device.account;
  state.ledger.SetLimits(account, MinOf(state, job, device), account.max());
  const Bytes peak =
      std::min(RoundUp(job.peak_to_bind.Resolve(state.devices[device].spec.total), kSegmentUnit),
               CapOf(account));
  if (!peak.zero()) Ledger::Declare(job.burster, account, peak);
}

}  // namespace mb::core
