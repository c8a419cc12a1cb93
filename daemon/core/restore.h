#pragma once

#include <set>

#include "daemon/core/saved.h"

namespace mb::core {

struct Parts;

// Rebuilds a core that has domains and nothing else from `saved`, which has passed its Check(). No
// limit applies, since the memory is in use whatever the limits now are. `at_hand` are the shared
// buffers whose descriptors the server has.
void Restore(Parts& parts, Saved saved, const std::set<ChargeId>& at_hand);

}  // namespace mb::core
