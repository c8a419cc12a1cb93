#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "daemon/kubelet/keeper.h"
#include "daemon/kubelet/libraries.h"

namespace mb::kubelet {

// What every container gets besides its domain.
struct Fittings {
  Libraries libraries;
  std::string cdi_kind;  // Empty if the GPU is asked for by NVIDIA_VISIBLE_DEVICES.
};

// Serves one resource to the kubelet, on a socket in its folder of device plugins.
// Ownership: borrows the keeper and the fittings.
// Threads: one at a time; the kubelet's calls run on gRPC's.
class Endpoint {
 public:
  // Whether each unit is healthy, by its id.
  using Offer = std::map<std::string, bool>;

  static std::unique_ptr<Endpoint> Create(const std::string& kubelet_folder,
                                          const std::string& resource, Keeper& keeper,
                                          const Fittings& fittings);

  // Removes the socket.
  virtual ~Endpoint() = default;

  virtual void Advertise(const Offer& offer) = 0;

  // Serves and registers unless it has, and again if the kubelet has restarted. OK while the
  // kubelet watches the units.
  virtual absl::Status Tend() = 0;
};

}  // namespace mb::kubelet
