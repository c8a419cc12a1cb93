#pragma once

#include <string>

#include "absl/status/status.h"

// The liveness and readiness probes of the device plugin. The plugin writes a health file after
// each round of reconciling, and `membroker-device-plugin --probe` reads it.
namespace mb::kubelet {

// Writes the file. `readiness` is OK, or says why containers cannot be served.
absl::Status ReportHealth(const std::string& path, const absl::Status& readiness);

// OK if the plugin has finished a round in the last two minutes.
absl::Status ProbeAlive(const std::string& path);
// OK if that round also found nothing wrong.
absl::Status ProbeReady(const std::string& path);

}  // namespace mb::kubelet
