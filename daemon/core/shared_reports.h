#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/core/name_waits.h"
#include "daemon/core/reports.h"
#include "daemon/core/shelf.h"

// What the core tells about shared buffers. None of these changes anything.
namespace mb::core {

// Those that `reader` may open, by name, without other users' commands.
std::vector<SharedStatus> ListBuffers(const World& world, const Shelf& shelf,
                                      const NameWaits& waits, const Peer& reader);

// What the wait is for, and on whom.
std::string WaitLine(const Shelf& shelf, const NameWait& wait);

// The longest wait for a name by `subject`, among those of `uid` if that is given.
std::optional<Explanation> ExplainNameWait(const Shelf& shelf, const NameWaits& waits,
                                           const Subject& subject, std::optional<uint32_t> uid,
                                           Instant now);

}  // namespace mb::core
