#pragma once

#include "absl/status/status.h"
#include "daemon/core/domains/domains.h"
#include "daemon/core/requests/clients.h"

// Checks that the core's data agrees with itself. Tests and the simulation do that after every
// step. The daemon does it after a restore, and after events if Settings::check_invariants is set.
namespace mb::core {

// Recounts the ledger and the pools from the charges, and returns the first mismatch.
absl::Status CheckInvariants(const CoreState& state, const Domains& domains, const Clients& clients,
                             const PressureTracker& pressure);

// Checks that the shared buffers agree with their names, uses, waiting opens and devices.
absl::Status CheckSharedBuffers(const CoreState& state, const Clients& clients,
                                const SharedBufferTable& buffer_table,
                                const SharedBufferRequests& buffer_requests);

// About how many objects the two checks visit, as a measure of what they cost.
size_t CountCheckedItems(const CoreState& state, const Domains& domains, const Clients& clients,
                         const SharedBufferTable& buffer_table);

}  // namespace mb::core
