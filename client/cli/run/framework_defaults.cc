#include "client/cli/run/framework_defaults.h"

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cli/rpc/device_selection.h"

namespace mb::cli {
namespace {

// Lists the variables that membroker has set, to tell them from the user's.
constexpr const char* kDefaultsVariable = "MEMBROKER_FRAMEWORK_DEFAULTS";

struct GrowthSetting {
  const char* name;
  const char* value;
  // The other variables by which a user says how this framework allocates.
  std::vector<const char*> related;
};

std::vector<GrowthSetting> GrowthSettings() {
  return {{"XLA_PYTHON_CLIENT_PREALLOCATE",
           "false",
           {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION",
            "XLA_PYTHON_CLIENT_ALLOCATOR"}},
          {"TF_FORCE_GPU_ALLOW_GROWTH", "true", {"TF_GPU_ALLOCATOR"}}};
}

bool IsSet(const char* name) { return !GetEnv(name).empty(); }

}  // namespace

bool IsCapped(const membroker::Client& client) {
  const Devices devices = UsableDevices(client);
  return std::all_of(devices.begin(), devices.end(), [&](int device) {
    return client.GetUsage(device).limit_bytes < client.GetDevice(device).budget_bytes;
  });
}

EnvVariables FrameworkDefaults(bool capped) {
  const std::set<std::string> inherited = absl::StrSplit(GetEnv(kDefaultsVariable), ',');
  EnvVariables variables = {{kDefaultsVariable, std::nullopt}};
  std::vector<std::string> names;
  for (const auto& [name, value, related] : GrowthSettings()) {
    const bool ours = inherited.contains(name) && GetEnv(name) == value;
    if (IsSet(name) && !ours) continue;
    if (capped || std::any_of(related.begin(), related.end(), IsSet)) {
      variables[name] = std::nullopt;
    } else {
      variables[name] = value;
      names.emplace_back(name);
    }
  }
  if (!names.empty()) variables[kDefaultsVariable] = absl::StrJoin(names, ",");
  return variables;
}

}  // namespace mb::cli
