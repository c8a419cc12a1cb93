#pragma once

#include <string>

#include "absl/status/statusor.h"

// Installs the preloaded shim and its libraries on the node, for containers to mount.

namespace mb::kubelet {

// Where a container sees the libraries.
inline constexpr const char* kContainerLibraryFolder = "/opt/membroker/lib";

// The paths of the node's copy.
struct ContainerLibraries {
  std::string folder;  // Mounted at kContainerLibraryFolder. It has a folder for each version.
  std::string preload_file;  // Mounted at /etc/ld.so.preload. It names this version's shim.
  std::string version;
};

// Copies `source` into `state_folder`, unless it is there. A running container keeps the preload
// file that it started with, and so never mixes two versions.
absl::StatusOr<ContainerLibraries> InstallLibraries(const std::string& source,
                                                    const std::string& state_folder);

// Call it only when no container uses any version.
void RemoveOtherVersions(const ContainerLibraries& libraries);

}  // namespace mb::kubelet
