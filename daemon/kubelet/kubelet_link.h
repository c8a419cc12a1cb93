#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/kubelet/leases.h"

namespace mb::kubelet {

// The kubelet's PodResources service. Threads: one at a time.
class KubeletLink {
 public:
  static std::unique_ptr<KubeletLink> Create(const std::string& kubelet_folder);

  virtual ~KubeletLink() = default;

  // Units count under any resource's name, so that containers outlast a change of the names.
  virtual absl::StatusOr<Listing> List() = 0;
};

}  // namespace mb::kubelet
