#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/kubelet/repairs.h"

namespace mb::kubelet {

// The plugin's calls to the daemon. Each gives Unavailable if the daemon is gone or silent, and
// removing what does not exist succeeds.
// Threads: one at a time.
class DaemonLink {
 public:
  // A lease's listener is in the folder of its name below `folders`.
  static std::unique_ptr<DaemonLink> Create(const std::string& socket, const std::string& folders);

  virtual ~DaemonLink() = default;

  // First makes the root domain, if there is none.
  virtual absl::StatusOr<DaemonView> Look() = 0;

  virtual absl::Status SetDomain(const std::string& domain, const Share& share) = 0;
  virtual absl::Status EndGuarantee(const std::string& domain) = 0;
  // With its shared buffers.
  virtual absl::Status RemoveDomain(const std::string& domain) = 0;

  virtual absl::Status AddListener(const std::string& lease, const std::string& domain) = 0;
  virtual absl::Status RemoveListener(const std::string& lease, const std::string& domain) = 0;
};

}  // namespace mb::kubelet
