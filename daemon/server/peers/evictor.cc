#include "daemon/server/peers/evictor.h"

#include <csignal>

#include "absl/strings/str_format.h"
#include "daemon/base/log.h"

namespace mb::server {

void Evictor::Evict(const std::vector<core::ProcessId>& targets, Duration grace,
                    const core::Peer& actor, Done done) {
  Eviction& eviction = evictions_.emplace_back(Eviction{.done = std::move(done)});
  for (const core::ProcessId target : targets) {
    const pid_t pid = processes_.PidOf(target);
    if (pid == 0 || eviction.living.contains(target)) continue;
    LogWarning(absl::StrFormat("%s (uid %d, pid %d) evicts process %d", actor.user, actor.uid,
                               actor.pid, pid));
    if (const absl::Status sent = processes_.Signal(target, SIGTERM); !sent.ok()) {
      LogError(std::string(sent.message()));
      eviction.outcome = sent;
      continue;
    }
    eviction.living.insert(target);
    if (eviction.outcome.ok()) eviction.outcome->push_back(pid);
    loop_.PostAfter(grace, [this, target, pid] {
      if (processes_.PidOf(target) == 0) return;
      LogWarning(absl::StrFormat("process %d outlived SIGTERM and gets SIGKILL", pid));
      const absl::Status sent = processes_.Signal(target, SIGKILL);
      if (!sent.ok()) LogError(std::string(sent.message()));
    });
  }
  FinishCompleted();
}

void Evictor::OnDeath(core::ProcessId process) {
  for (Eviction& eviction : evictions_) eviction.living.erase(process);
  FinishCompleted();
}

void Evictor::FinishCompleted() {
  evictions_.remove_if([](const Eviction& eviction) {
    if (eviction.living.empty()) eviction.done(eviction.outcome);
    return eviction.living.empty();
  });
}

}  // namespace mb::server
