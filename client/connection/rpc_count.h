#pragma once

#include <atomic>
#include <cstdint>

namespace mb::connection {

// Counts every request that this process has sent to a daemon, resent ones included. Programs read
// it with membroker_rpc_count.
inline std::atomic<uint64_t> rpc_count = 0;

inline void CountRpc() { rpc_count.fetch_add(1, std::memory_order_relaxed); }

}  // namespace mb::connection
