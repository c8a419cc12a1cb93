#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/core/api/reports.h"
#include "daemon/core/memory/pending_opens.h"
#include "daemon/core/memory/shared_buffer_table.h"

// Reports about shared buffers, for `membroker buffer list` and `membroker why`. None of these
// functions changes anything.
namespace mb::core {

// The buffers that `reader` may open, sorted by name, without other users' commands.
std::vector<SharedStatus> ListBuffers(const CoreState& state, const SharedBufferTable& buffer_table,
                                      const PendingOpens& waits, const Peer& reader);

// One line on which buffer the call waits for, and who is filling it.
std::string FormatWait(const SharedBufferTable& buffer_table, const PendingOpen& wait);

// Explains the longest wait of `subject` for a shared buffer, among those of `uid` if that is
// given.
std::optional<Explanation> ExplainPendingOpen(const SharedBufferTable& buffer_table,
                                              const PendingOpens& waits, const Subject& subject,
                                              std::optional<uint32_t> uid, Instant now);

}  // namespace mb::core
