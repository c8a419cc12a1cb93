#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/kubelet/leases.h"

namespace mb::kubelet {

// Asks the kubelet's PodResources service which pods are on the node, and which containers have the
// plugin's units.
// Threads: one at a time.
class PodResourcesClient {
 public:
  static std::unique_ptr<PodResourcesClient> Create(const std::string& kubelet_folder);

  virtual ~PodResourcesClient() = default;

  // Finds units under any resource's name, so that containers outlast a change of --resource.
  virtual absl::StatusOr<PodListing> List() = 0;
};

}  // namespace mb::kubelet
