#pragma once

#include "absl/status/status.h"
#include "daemon/core/clients.h"
#include "daemon/core/domains.h"

namespace mb::core {

// Recounts the ledger and the pools from the charges, and returns the first mismatch.
absl::Status CheckInvariants(const World& world, const Domains& domains, const Clients& clients);

// Whether the shared buffers agree with their names, uses, waits and devices.
absl::Status CheckSharing(const World& world, const Clients& clients, const Shelf& shelf,
                          const Sharing& sharing);

}  // namespace mb::core
