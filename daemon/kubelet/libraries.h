#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace mb::kubelet {

inline constexpr const char* kContainerLibraries = "/opt/membroker/lib";

// The node's copy of the shim and its libraries, for containers to mount.
struct Libraries {
  std::string folder;        // For kContainerLibraries. It has a folder for each version.
  std::string preload_file;  // For /etc/ld.so.preload. It names this version's shim.
  std::string version;
};

// Copies `source` into `state_folder`, unless it is there. A running container keeps the preload
// file that it started with, and so never mixes two versions.
absl::StatusOr<Libraries> InstallLibraries(const std::string& source,
                                           const std::string& state_folder);

// For when no container uses any.
void RemoveOtherVersions(const Libraries& libraries);

}  // namespace mb::kubelet
