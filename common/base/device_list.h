#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

// Parses the lists of devices that people write in options and in the configuration.
namespace mb {

// Whether `text` is the word `all`, in any letter case.
bool MeansAllDevices(const std::string& text);

// Splits `0,1` or `0, GPU-...` into its indexes and UUIDs, without asking whether they exist. `all`
// gives an empty list. The error names the value and the accepted forms.
absl::StatusOr<std::vector<std::string>> ParseDeviceList(const std::string& text);

}  // namespace mb
