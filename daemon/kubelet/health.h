#pragma once

#include <string>

#include "absl/status/status.h"

// The plugin's health, passed to its probes in a file that it writes after each round.
namespace mb::kubelet {

// `readiness` is OK, or why containers cannot be served.
absl::Status ReportHealth(const std::string& path, const absl::Status& readiness);

// OK if a round has ended lately.
absl::Status ProbeAlive(const std::string& path);
// OK if that round also found nothing wrong.
absl::Status ProbeReady(const std::string& path);

}  // namespace mb::kubelet
