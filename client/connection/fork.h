#pragma once

#include <atomic>
#include <mutex>

// Keeps the library safe across fork. A child of a process that has connected shares its parent's
// poller and has none of its threads. So the library refuses every call in such a child, and closes
// its own sockets there.
namespace mb::connection {

inline std::atomic<bool> in_forked_child{false};

// Whether this process is such a child.
inline bool InForkedChild() { return in_forked_child.load(std::memory_order_relaxed); }

// Makes fork wait while the returned lock is held. Hold it for the short time between making a
// descriptor or a mapping and marking it as not to be inherited.
std::unique_lock<std::mutex> HoldOffFork();

// Has a forked child close `socket`, unless it has been closed before. Needs HoldOffFork's lock.
void CloseInChild(int socket, const std::unique_lock<std::mutex>& held);

}  // namespace mb::connection
