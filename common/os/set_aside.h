#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace mb {

// Moves a file out of the way without deleting it. Renames `path` to the first free one of
// `path.old-1`, `path.old-2` and so on, and returns that name. NotFound if there is no such file.
absl::StatusOr<std::string> SetAside(const std::string& path);

}  // namespace mb
