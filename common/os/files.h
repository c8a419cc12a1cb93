#pragma once

#include <set>
#include <string>

#include "absl/status/statusor.h"

// Small helpers for files and paths.
namespace mb {

// Reads up to `most` bytes from the start of a file. Returns NotFound for a missing file, and for a
// file in /proc whose process is gone.
absl::StatusOr<std::string> ReadFileStart(const std::string& path, size_t most);

// Reads from a file or a pipe until its end, or an error.
std::string ReadToEnd(int descriptor);

// The names in a folder, without "." and "..". Empty if it cannot be read.
std::set<std::string> ListFolder(const std::string& path);

// "/run/membroker" for "/run/membroker/broker.sock", and "." for a bare name.
std::string FolderOf(const std::string& path);

}  // namespace mb
