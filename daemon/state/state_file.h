#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

// Files that a kill at any instant leaves whole. One that cannot be understood goes to SetAside()
// of common/os/set_aside.h.
// Threads: any, but only one for each path.
namespace mb::state {

// CRC-32, as zlib and gzip compute it.
uint32_t Checksum(std::string_view bytes);

// The whole file; NotFound if there is none. It refuses one of more than `most` bytes, and what a
// stranger could have put into a shared folder: anything but a plain file of this user, of root or
// of the folder's owner.
absl::StatusOr<std::string> ReadStateFile(const std::string& path, size_t most);

// What a write must outlast. Only kReboot waits for the disk.
enum class Survives { kKill, kReboot };

// Gives `path` these bytes or leaves it as it was, by way of `path.new`. Only this user may read
// the new file. Returns it, open for appending.
absl::StatusOr<UniqueFd> ReplaceFile(const std::string& path, std::string_view bytes,
                                     Survives survives);

// Makes `folder` and its missing parents, so that they outlast a reboot.
absl::Status MakeFolders(const std::string& folder);

}  // namespace mb::state
