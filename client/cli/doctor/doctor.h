#pragma once

#include <string>

#include "absl/status/status.h"
#include "client/cli/base/commands.h"

namespace mb::cli {

struct DoctorFlags {
  Flag domain;
  Flag device;
  Flag timeout;
};

// Checks all that stands between this process and brokered memory, and prints a fix for each fault.
absl::Status Doctor(const std::string& socket, const DoctorFlags& flags);

}  // namespace mb::cli
