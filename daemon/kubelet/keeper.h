#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/kubelet/daemon_link.h"
#include "daemon/kubelet/kubelet_link.h"
#include "daemon/kubelet/leases.h"

namespace mb::kubelet {

// Keeps a domain and a listener in the daemon for each active lease, and no others. It stores the
// leases before it acts on them.
// Threads: any. One call runs at a time, so no listing is applied after a later Allocate.
class Keeper {
 public:
  struct Grant {
    Share share;
    std::string folder;  // With the container's socket.
  };

  struct Round {
    absl::StatusOr<std::vector<Gpu>> gpus;
    absl::Status listed;  // Whether the kubelet answered.
    bool idle = false;    // No container has had units since the node started.
  };

  // Its files and the containers' folders are beside the daemon's `socket`.
  Keeper(const std::string& socket, const std::string& kubelet_folder, const Terms& terms,
         Duration grace);

  // Call it first. A file of leases that cannot be understood is set aside.
  absl::Status Load();

  // Compares the kubelet with the daemon, and mends the daemon.
  Round Tend();

  // A refusal ends the pod for good. So it refuses only units that can never serve, and leaves
  // whatever the daemon cannot do yet to Start().
  absl::StatusOr<Grant> Allocate(const Units& units);

  // OK once the container's domain and listener are there. Else the kubelet tries again.
  absl::Status Start(const Units& units);

 private:
  // Why leases have no domain, by their names.
  using Failures = std::map<std::string, absl::Status>;

  absl::StatusOr<DaemonView> Look();
  absl::StatusOr<Listing> Observe(const DaemonView& view);
  absl::StatusOr<Failures> Mend(DaemonView& view);
  absl::Status RemoveStale(DaemonView& view, std::set<std::string>& problems);
  absl::Status Provide(const std::string& name, const Lease& lease, DaemonView& view);
  absl::Status Store();

  const Terms terms_;
  const std::string folders_;
  const std::string leases_file_;

  std::mutex mutex_;
  std::unique_ptr<DaemonLink> daemon_;
  std::unique_ptr<KubeletLink> kubelet_;
  Leases leases_;
  std::string stored_;
  std::vector<Gpu> gpus_;           // As last seen.
  std::set<std::string> problems_;  // Logged already, and not over.
};

}  // namespace mb::kubelet
