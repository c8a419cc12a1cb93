#pragma once

#include <set>

#include "daemon/core/model/journal_state.h"

namespace mb::core {

struct Parts;

// Rebuilds the clients, jobs, charges and shared buffers of an earlier daemon from its journal.
// `parts` must have domains and nothing else, and `saved` must have passed its Check(). No limit
// applies, since the memory is in use whatever the limits now are. `with_descriptor` are the shared
// buffers whose descriptors the server has.
void Restore(Parts& parts, JournalState saved, const std::set<ChargeId>& with_descriptor);

}  // namespace mb::core
