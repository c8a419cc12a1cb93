#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace mb {

// The first `most` bytes of a file. NotFound also stands for a file in /proc whose process is gone.
absl::StatusOr<std::string> ReadFileStart(const std::string& path, size_t most);

// "/run/membroker" for "/run/membroker/broker.sock", and "." for a bare name.
std::string FolderOf(const std::string& path);

}  // namespace mb
