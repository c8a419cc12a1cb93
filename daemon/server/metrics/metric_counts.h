#pragma once

#include <prometheus/metric_family.h>

#include <memory>
#include <vector>

#include "common/events/event.h"

namespace prometheus {
class Registry;
}

namespace mb::server {

// The Prometheus counters and histograms of each device, updated from the core's event records.
// Threads: any.
// Invariant: the series exist from the start, so that a first increase shows as one, and no label
// holds anything that a client chose.
class MetricCounts {
 public:
  explicit MetricCounts(size_t devices);
  ~MetricCounts();

  void Count(RingKind ring, const Event& event);
  std::vector<prometheus::MetricFamily> Collect() const;

 private:
  struct Series;

  std::unique_ptr<prometheus::Registry> registry_;
  std::vector<Series> devices_;
};

}  // namespace mb::server
