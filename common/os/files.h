#pragma once

#include <string>

#include "absl/status/statusor.h"

// Small helpers for files and paths.
namespace mb {

// Reads up to `most` bytes from the start of a file. Returns NotFound for a missing file, and for a
// file in /proc whose process is gone.
absl::StatusOr<std::string> ReadFileStart(const std::string& path, size_t most);

// "/run/membroker" for "/run/membroker/broker.sock", and "." for a bare name.
std::string FolderOf(const std::string& path);

}  // namespace mb
