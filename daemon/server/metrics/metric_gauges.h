#pragma once

#include <prometheus/metric_family.h>

#include <map>
#include <string>
#include <vector>

#include "daemon/core/api/reports.h"
#include "membroker/v1/admin.pb.h"

// Turns a snapshot of the core's status into Prometheus gauges for the devices and the domains.
// A gauge that is just one field of the status is declared at that field, in admin.proto.

namespace mb::server {

// What the core's thread copies out for a scrape.
struct MetricSnapshot {
  uint64_t started_ns = 0;  // Wall time.
  std::vector<core::DeviceSpec> specs;
  membroker::v1::GetStatusResponse status;
  std::vector<Duration> longest_waits;  // By device. The status has only whole milliseconds.
  std::vector<std::map<std::string, uint64_t>> refusals;  // By device, then by domain.
  std::map<RingKind, uint64_t> lost;
};

// Jobs get no series, since they come and go; they count in their ancestors' figures.
std::vector<prometheus::MetricFamily> ToFamilies(const MetricSnapshot& snapshot);

// Calls `visit` with a domain's name and with each of its ancestors'.
void ForDomainAndAncestors(const std::string& name, const auto& visit) {
  for (size_t end = name.size(); end != 0 && end != std::string::npos;
       end = name.rfind('/', end - 1)) {
    visit(name.substr(0, end));
  }
}

}  // namespace mb::server
