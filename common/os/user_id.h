#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace mb {

// The uid of a user who is given by name or by number. The look-up may block.
absl::StatusOr<uint32_t> FindUserId(const std::string& user);

}  // namespace mb
