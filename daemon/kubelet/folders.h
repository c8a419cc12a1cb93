#pragma once

#include <sys/types.h>

#include <string>

#include "absl/status/status.h"

// Small file system helpers of the device plugin.

namespace mb::kubelet {

std::string JoinPath(const std::string& folder, const std::string& name);

// The mode of folders that containers mount, since a container may run as any user.
inline constexpr mode_t kPublicFolder = 0755;

// Makes `folder` with any missing parents, and gives it `mode` whatever the umask.
absl::Status MakeFolder(const std::string& folder, mode_t mode);

// Removes `folder` with its contents. It need not exist.
absl::Status RemoveFolder(const std::string& folder);

}  // namespace mb::kubelet
