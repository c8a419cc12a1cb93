#pragma once

#include <optional>

#include "daemon/core/state.h"

namespace mb::core {

// The room that a request leaves to other bursts, and when the first of them loses its claim to it.
struct Yield {
  Lack lack;
  Instant until;
};

// Whether the burster is growing now, or was until it had to wait a moment ago.
bool IsClimbing(const World& world, const Burster& burster);

// The safety test lets the last of the room go to many bursts, of which only one can then finish,
// and the device idles at each handover. So a burster leaves the rest of their peaks to those that
// are climbing and nearer to them, unless their priority is lower. That is also the order in which
// the safety test has them finish. Cost: one pass over the bursters in mid-burst.
std::optional<Yield> FindYield(World& world, Account& account, Bytes size);

}  // namespace mb::core
