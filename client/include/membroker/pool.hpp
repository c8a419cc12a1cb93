// The types for a client's usage, and for its domain's pool: the freed segments that the daemon
// keeps for reuse. Client returns them; membroker/pool.h has the details.

#pragma once

#include "membroker/base.hpp"
#include "membroker/pool.h"

namespace membroker {

using Usage = membroker_usage;
using PoolReport = membroker_pool_report;

// While a ReuseHold exists, segments freed into the domain's pool stay charged and are not reused.
class ReuseHold : public detail::Owner<membroker_hold, membroker_hold_end> {
 public:
  using Owner::Owner;

  void End() { detail::Check(membroker_hold_end(release())); }
};

}  // namespace membroker
