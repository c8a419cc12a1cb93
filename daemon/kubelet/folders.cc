#include "daemon/kubelet/folders.h"

#include <sys/stat.h>

#include <cerrno>
#include <filesystem>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/base/state_file.h"

namespace mb::kubelet {

std::string JoinPath(const std::string& folder, const std::string& name) {
  return std::filesystem::path(folder) / name;
}

absl::Status MakeFolder(const std::string& folder, mode_t mode) {
  MB_RETURN_IF_ERROR(MakeFolders(folder));
  if (chmod(folder.c_str(), mode) == 0) return absl::OkStatus();
  return ErrnoError(errno, "cannot set the mode of " + Quote(folder));
}

absl::Status RemoveFolder(const std::string& folder) {
  std::error_code error;
  std::filesystem::remove_all(folder, error);
  return error ? ErrnoError(error.value(), "cannot remove " + Quote(folder)) : absl::OkStatus();
}

}  // namespace mb::kubelet
