#include "daemon/kubelet/container_libraries.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "daemon/base/state_file.h"
#include "daemon/kubelet/folders.h"

namespace mb::kubelet {
namespace {

constexpr const char* kShimName = "libmembroker_preload.so";

// Writes the file unless it is right already, and lets every user read it.
absl::Status Publish(const std::string& path, const std::string& bytes) {
  const absl::StatusOr<std::string> present = ReadFileStart(path, bytes.size() + 1);
  if (!present.ok() || *present != bytes) {
    MB_RETURN_IF_ERROR(ReplaceFile(path, bytes, Durability::kSurvivesKill).status());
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

absl::StatusOr<ContainerLibraries> InstallLibraries(const std::string& source,
                                                    const std::string& state_folder) {
  const std::set<std::string> names = ListFolder(source);
  if (!names.contains(kShimName)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has no %s; give --libraries a folder that ./dev container-libraries has made",
        Quote(source), kShimName));
  }
  std::string digests;
  for (const std::string& name : names) {
    MB_ASSIGN_OR_RETURN(const std::string bytes, ReadLibrary(JoinPath(source, name)));
    absl::StrAppendFormat(&digests, "%s %x\n", name, Checksum(bytes));
  }
  ContainerLibraries libraries{JoinPath(state_folder, "lib"),
                               JoinPath(state_folder, "ld.so.preload"),
                               absl::StrFormat("%08x", Checksum(digests))};
  const std::string target = JoinPath(libraries.folder, libraries.version);
  MB_RETURN_IF_ERROR(MakeFolder(libraries.folder, kPublicFolder));
  MB_RETURN_IF_ERROR(MakeFolder(target, kPublicFolder));
  for (const std::string& name : names) {
    MB_ASSIGN_OR_RETURN(const std::string bytes, ReadLibrary(JoinPath(source, name)));
    MB_RETURN_IF_ERROR(Publish(JoinPath(target, name), bytes));
  }
  MB_RETURN_IF_ERROR(Publish(
      libraries.preload_file,
      absl::StrFormat("%s/%s/%s\n", kContainerLibraryFolder, libraries.version, kShimName)));
  return libraries;
}

void RemoveOtherVersions(const ContainerLibraries& libraries) {
  for (const std::string& version : ListFolder(libraries.folder)) {
    if (version != libraries.version) {
      RemoveFolder(JoinPath(libraries.folder, version)).IgnoreError();
    }
  }
}

}  // namespace mb::kubelet
