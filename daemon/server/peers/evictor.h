#pragma once

#include <functional>
#include <list>
#include <set>
#include <vector>

#include "daemon/server/peers/process_table.h"

namespace mb::server {

// Ends processes for an operator's `membroker evict`. An eviction runs to its end even if the
// operator hangs up.
// Ownership: borrows its constructor's arguments, and must live for as long as the loop runs.
// Threads: only the event loop's.
class Evictor {
 public:
  // Gets the processes' pids once all have died, or why one could not be signalled.
  using Done = std::function<void(const absl::StatusOr<std::vector<uint32_t>>&)>;

  Evictor(EventLoop& loop, const ProcessTable& processes) : loop_(loop), processes_(processes) {}

  // Sends SIGTERM now, and SIGKILL to those that outlive `grace`.
  void Evict(const std::vector<core::ProcessId>& targets, Duration grace, const core::Peer& actor,
             Done done);
  void OnDeath(core::ProcessId process);

 private:
  struct Eviction {
    std::set<core::ProcessId> living;
    absl::StatusOr<std::vector<uint32_t>> outcome = std::vector<uint32_t>();
    Done done;
  };

  void FinishCompleted();

  EventLoop& loop_;
  const ProcessTable& processes_;
  std::list<Eviction> evictions_;
};

}  // namespace mb::server
