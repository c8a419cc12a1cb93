#include "daemon/kubelet/libraries.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "daemon/kubelet/folders.h"
#include "daemon/state/state_file.h"

namespace mb::kubelet {
namespace {

constexpr const char* kShimName = "libmembroker_preload.so";

// Writes the file unless it is right already, and lets every user read it.
absl::Status Publish(const std::string& path, const std::string& bytes) {
  const absl::StatusOr<std::string> present = ReadFileStart(path, bytes.size() + 1);
  if (!present.ok() || *present != bytes) {
    MB_RETURN_IF_ERROR(state::ReplaceFile(path, bytes, state::Survives::kKill).status());
  }
  if (chmod(path.c_str(), 0644) == 0) return absl::OkStatus();
  return ErrnoError(errno, "cannot make " + Quote(path) + " readable");
}

absl::StatusOr<std::string> ReadLibrary(const std::string& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) return ErrnoError(error.value(), "cannot copy " + Quote(path));
  return ReadFileStart(path, size);
}

}  // namespace

absl::StatusOr<Libraries> InstallLibraries(const std::string& source,
                                           const std::string& state_folder) {
  const std::set<std::string> names = ListFolder(source);
  if (!names.contains(kShimName)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has no %s; give --libraries a folder that scripts/container-libraries.sh has made",
        Quote(source), kShimName));
  }
  std::string digests;
  for (const std::string& name : names) {
    MB_ASSIGN_OR_RETURN(const std::string bytes, ReadLibrary(JoinPath(source, name)));
    absl::StrAppendFormat(&digests, "%s %x\n", name, state::Checksum(bytes));
  }
  Libraries libraries{JoinPath(state_folder, "lib"), JoinPath(state_folder, "ld.so.preload"),
                      absl::StrFormat("%08x", state::Checksum(digests))};
  const std::string target = JoinPath(libraries.folder, libraries.version);
  MB_RETURN_IF_ERROR(MakeFolder(libraries.folder, kPublicFolder));
  MB_RETURN_IF_ERROR(MakeFolder(target, kPublicFolder));
  for (const std::string& name : names) {
    MB_ASSIGN_OR_RETURN(const std::string bytes, ReadLibrary(JoinPath(source, name)));
    MB_RETURN_IF_ERROR(Publish(JoinPath(target, name), bytes));
  }
  MB_RETURN_IF_ERROR(
      Publish(libraries.preload_file,
              absl::StrFormat("%s/%s/%s\n", kContainerLibraries, libraries.version, kShimName)));
  return libraries;
}

void RemoveOtherVersions(const Libraries& libraries) {
  for (const std::string& version : ListFolder(libraries.folder)) {
    if (version != libraries.version) {
      RemoveFolder(JoinPath(libraries.folder, version)).IgnoreError();
    }
  }
}

}  // namespace mb::kubelet
