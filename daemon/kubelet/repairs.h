#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/kubelet/leases.h"
#include "daemon/kubelet/units.h"

// What must change in the daemon for it to match the leases. Nothing here remembers earlier steps,
// so whatever a restart or a failure interrupts is finished the next time.
namespace mb::kubelet {

// The plugin's part of the daemon's state.
struct DaemonView {
  struct Domain {
    std::vector<std::string> gpus;
    Bytes min;
    Bytes max;
    bool has_clients = false;  // Its jobs' count too.
  };

  std::vector<Gpu> gpus;
  std::map<std::string, Domain> domains;         // The root domain's children.
  std::map<std::string, std::string> listeners;  // Each one's domain, by its lease's name.
  std::set<std::string> broken;                  // Those of them that the daemon could not open.
};

// The leases whose own domains have clients.
std::set<std::string> BusyLeases(const Leases& leases, const DaemonView& view);

// The listeners that no container should reach any more, by their leases' names.
std::vector<std::string> StaleListeners(const Leases& leases, const DaemonView& view);

// The domains to which no listener leads.
std::vector<std::string> StaleDomains(const DaemonView& view);

struct Repair {
  std::string domain;
  bool sets_domain = false;
  bool makes_listener = false;
};

// For an active lease, once the stale listeners are gone. A new domain is named after the container
// or pod, and never gets the name of one that exists.
Repair RepairOf(const Lease& lease, const Share& share, const DaemonView& view);

}  // namespace mb::kubelet
