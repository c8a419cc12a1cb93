#include "daemon/core/precedence.h"

#include <algorithm>

#include "daemon/core/trial.h"

namespace mb::core {
namespace {

Instant ClimbEnds(const World& world, const Burster& burster) {
  const Timing& timing = world.settings.timing;
  return burster.grew + (burster.waiters > 0 ? timing.passing : timing.climb);
}

int32_t PriorityOf(const Account& account) {
  const Domain* domain = account.stake != nullptr ? account.stake->client->domain : account.domain;
  return domain->settings.priority;
}

}  // namespace

bool IsClimbing(const World& world, const Burster& burster) {
  return burster.above > 0 && world.now < ClimbEnds(world, burster);
}

std::optional<Yield> FindYield(World& world, Account& account, Bytes size) {
  Account* own = &account;
  while (own != nullptr && own->burster == nullptr) own = own->parent;
  if (own == nullptr) return std::nullopt;

  const Account& root = RootOf(account);
  const Bytes own_need = TopOf(*own) - own->inner;
  Trial trial(world.ledger);
  Instant until = kNever;
  for (const Burster* burster : world.ledger.bursting()) {
    if (!IsClimbing(world, *burster)) continue;
    for (Account* other : burster->accounts) {
      if (!other->above_guarantee || TopOf(*other) - other->inner >= own_need ||
          !other->IsWithin(root) || own->IsWithin(*other) || other->IsWithin(*own) ||
          PriorityOf(*other) < PriorityOf(*own)) {
        continue;
      }
      trial.Raise(*other, TopOf(*other) - trial.Inner(*other));
      until = std::min(until, ClimbEnds(world, *burster));
    }
  }
  if (until == kNever) return std::nullopt;
  const Lack lack = trial.FindLack(account, size);
  return lack.limit != nullptr ? std::optional(Yield{lack, until}) : std::nullopt;
}

}  // namespace mb::core
