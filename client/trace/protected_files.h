#pragma once

#include <string>

#include "absl/status/status.h"

namespace mb::trace {

// Keeps a trace or other output from overwriting a file that a daemon needs: a socket, a ring, a
// journal, stored domains, the device plugin's leases, a log or a lock. Returns InvalidArgument if
// `path` leads to one. It examines the file itself, so links and other spellings of the path make
// no difference. A missing file is OK.
absl::Status CheckReplaceable(const std::string& path);

}  // namespace mb::trace
