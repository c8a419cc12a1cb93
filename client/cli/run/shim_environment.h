#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "client/cli/base/commands.h"

// The environment variables that put a program under the broker.
namespace mb::cli {

inline constexpr const char* kDefaultWait = "5m";
inline constexpr const char* kWaitVariable = "MEMBROKER_WAIT";
inline constexpr const char* kQuietVariable = "MEMBROKER_QUIET";

using EnvVariables = std::map<std::string, std::string>;

// Empty if it is not set.
std::string GetEnv(const char* name);

// `flag`, else the job or domain that this process is under at `socket`, else empty for the
// default.
absl::StatusOr<std::string> ChooseDomain(const Flag& flag, const std::string& socket);

// This process's LD_PRELOAD with the shim first, and only there.
absl::StatusOr<std::string> PreloadWithShim();

EnvVariables ShimVariables(const std::string& preload, const std::string& socket,
                           const std::string& domain, const std::string& wait);

}  // namespace mb::cli
