#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/cli/rpc/admin_client.h"

namespace mb::cli {

// Reads whom a command is about. A number is a pid. A final slash makes it a domain's name:
// "2024/".
absl::StatusOr<v1::Subject> ReadSubject(const std::string& text);

}  // namespace mb::cli
