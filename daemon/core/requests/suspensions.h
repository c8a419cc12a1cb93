#pragma once

#include <list>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "daemon/core/requests/clients.h"

namespace mb::core {

// Carries out `membroker suspend` and `resume`. A suspension is a flag on a job or a client, which
// the wait queue obeys. Setting it also has every process under it spill all that it can, and the
// call is answered when they have.
class Suspensions {
 public:
  Suspensions(CoreState& state, Domains& domains, Clients& clients, SpillTracker& spills,
              WaitQueue& queue)
      : state_(state), domains_(domains), clients_(clients), spills_(spills), queue_(queue) {}

  // `call` gets its answer, at once or later, unless this returns an error.
  absl::Status Suspend(CallId call, const Subject& subject, const Peer& actor);
  absl::StatusOr<Resumed> Resume(const Subject& subject, const Peer& actor);

  // Takes each open call as far as it can go. Must follow every event.
  void Advance();
  // Answers with `why`, and ends the suspension that the call began.
  void Abandon(CallId call, const absl::Status& why);
  // Answers with `why`. The suspensions stay.
  void AbandonAll(const absl::Status& why);

 private:
  // A job, or else the clients of one process.
  struct Target {
    std::string job;
    ProcessId process{};

    bool operator==(const Target&) const = default;
  };
  // How far one client has got on one device.
  struct Progress {
    Bytes spilled_before;
    AskId ask{};
    bool done = false;
  };
  struct OpenCall {
    CallId call{};
    Target target;
    bool was_suspended = false;
    Instant gives_up{};  // On processes that stay busy.
    std::map<std::pair<ClientId, DeviceIndex>, Progress> progress;
  };

  absl::StatusOr<Target> FindTarget(const Subject& subject, const Peer& actor) const;
  // Those at and below the target.
  std::vector<Client*> ClientsOf(const Target& target) const;
  // Returns whether the target itself was suspended before.
  bool SetSuspended(const Target& target, bool suspended);
  // Each returns whether the spilling is done, or the reason why it cannot be.
  absl::StatusOr<bool> Advance(OpenCall& open);
  absl::StatusOr<bool> Advance(const OpenCall& open, ClientDeviceState& client_device,
                               Progress& progress);
  Suspended ReportOf(const OpenCall& open) const;

  CoreState& state_;
  Domains& domains_;
  Clients& clients_;
  SpillTracker& spills_;
  WaitQueue& queue_;
  std::list<OpenCall> open_;
};

}  // namespace mb::core
