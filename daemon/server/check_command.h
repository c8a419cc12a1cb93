#pragma once

#include "absl/status/status.h"
#include "daemon/server/config/config.h"
#include "daemon/server/flags.h"

namespace mb::server {

// `membrokerd --check`: checks `config` against this machine's devices, or as far as possible
// without any, and changes nothing. It prints the verdict and the warnings for a valid
// configuration on stdout, and returns the error for an invalid one.
absl::Status RunCheckCommand(const Flags& flags, const Config& config);

}  // namespace mb::server
