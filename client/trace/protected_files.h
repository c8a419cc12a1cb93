#pragma once

#include <string>

#include "absl/status/status.h"

namespace mb::trace {

// Refuses a path as the place for a trace or other output if it leads to a file that a daemon
// needs: a socket, a ring, a journal, stored domains, a plugin's leases, a log or a lock. It goes
// by the file itself, so links and other spellings of the path make no difference. Accepts a
// missing file.
absl::Status CheckReplaceable(const std::string& path);

}  // namespace mb::trace
