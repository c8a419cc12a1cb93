#include "daemon/core/binding.h"

#include "daemon/core/domain_rules.h"

namespace mb::core {
namespace {

Bytes MinOf(const World& world, const Domain& job, DeviceIndex device) {
  if (!job.shares[device].allowed) return {};
  return job.settings.min.Resolve(world.devices[device].spec.total);
}

}  // namespace

Domain* UnboundOver(const Stake& stake) {
  Domain* outermost = nullptr;
  for (Domain* level = stake.client->domain; level->job; level = level->parent) {
    if (!level->shares[stake.device].bound) outermost = level;
  }
  return outermost;
}

Bytes SizeToBind(const World& world, const Domain& job, DeviceIndex device) {
  return MinOf(world, job, device) - job.shares[device].account.claim;
}

Lack FindLackToBind(const World& world, Domain& job, DeviceIndex device) {
  Account& account = job.shares[device].account;
  Bytes rise = SizeToBind(world, job, device);
  if (const Lack lack = FindLack(account, rise); lack.limit != nullptr) return lack;
  for (const Account* level = &account; level->parent != nullptr; level = level->parent) {
    rise -= level->claim - level->inner;
  }
  if (rise.zero() || account.users > 0) return {};
  const DeviceAccount& root = world.devices[device].account;
  const Bytes shortfall = root.inner + rise + root.context * (root.contexts + 1) - root.usable;
  return shortfall.zero() ? Lack{} : Lack{&RootOf(account), shortfall};
}

Lack FindLastingLackToBind(const World& world, Domain& job, DeviceIndex device) {
  Bytes least = MinOf(world, job, device);
  const Account* below = &job.shares[device].account;
  for (Account* level = below->parent; level != nullptr; below = level, level = level->parent) {
    for (const Account* child : level->children) {
      if (child != below) least += LastingGuarantee(*child);
    }
    const Bytes limit = ConfiguredMax(*level);
    if (least > limit) return {level, least - limit};
    least = std::max(least, level->min);
  }
  return {};
}

void Bind(World& world, Domain& job, DeviceIndex device) {
  Share& share = job.shares[device];
  if (share.bound) return;
  share.bound = true;
  world.changes.domains.push_back(job.name);
  Account& account = share.account;
  world.ledger.SetLimits(account, MinOf(world, job, device), account.max);
  const Bytes peak =
      std::min(RoundUp(job.peak_to_bind.Resolve(world.devices[device].spec.total), kSegmentUnit),
               CapOf(account));
  if (!peak.zero()) Ledger::Declare(job.burster, account, peak);
}

}  // namespace mb::core
