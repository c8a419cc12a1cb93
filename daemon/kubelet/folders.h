#pragma once

#include <sys/types.h>

#include <set>
#include <string>

#include "absl/status/status.h"

namespace mb::kubelet {

std::string JoinPath(const std::string& folder, const std::string& name);

// The names in a folder; none if it cannot be read.
std::set<std::string> ListFolder(const std::string& folder);

// A container may be any user.
inline constexpr mode_t kPublicFolder = 0755;

// Makes it with any missing parents, and gives it this mode whatever the umask.
absl::Status MakeFolder(const std::string& folder, mode_t mode);

// With its contents. It need not exist.
absl::Status RemoveFolder(const std::string& folder);

}  // namespace mb::kubelet
