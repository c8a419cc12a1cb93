#include "daemon/server/metrics/metric_gauges.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/base/text.h"

namespace mb::server {
namespace {

using MetricLabels = std::vector<prometheus::ClientMetric::Label>;

// Gathers samples into their families. A name that ends in "_total" is a counter's.
class Families {
 public:
  void Add(const std::string& name, const char* help, const MetricLabels& labels, double value) {
    const auto [entry, fresh] = families_.try_emplace(name);
    if (fresh) {
      using Type = prometheus::MetricType;
      entry->second = {name, help, name.ends_with("_total") ? Type::Counter : Type::Gauge};
    }
    entry->second.metric.push_back({.label = labels, .counter = {value}, .gauge = {value}});
  }
  void Add(const std::string& name, const char* help, const MetricLabels& labels, uint64_t count) {
    Add(name, help, labels, static_cast<double>(count));
  }
  void Add(const std::string& name, const char* help, const MetricLabels& labels, Bytes size) {
    Add(name, help, labels, size.count());
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> all;
    all.reserve(families_.size());
    for (auto& entry : families_) all.push_back(std::move(entry.second));
    return all;
  }

 private:
  std::map<std::string, prometheus::MetricFamily> families_;
};

void AddDeviceGauges(Families& out, const std::string& index, const core::DeviceSpec& spec,
                     const core::DeviceStatus& status) {
  const MetricLabels device = {{"device", index}};
  out.Add("membroker_device_info", "Always 1; the labels say which GPU an index is.",
          {{"device", index}, {"uuid", Printable(spec.uuid)}}, 1.0);
  out.Add("membroker_device_healthy", "1 if the device can grant memory, else 0.", device,
          status.unhealthy.empty() ? 1.0 : 0.0);
  for (const auto& [state, size] : {std::pair{"held", status.held},
                                    {"cached", status.cached},
                                    {"unmanaged", status.unmanaged},
                                    {"free", status.free}}) {
    out.Add("membroker_device_bytes", "The device's memory; the states add up to its size.",
            {{"device", index}, {"state", state}}, size);
  }
  out.Add("membroker_device_size_bytes", "All of the device's memory.", device, spec.total);
  out.Add("membroker_device_budget_bytes", "What the daemon may hand out.", device, spec.budget);
  out.Add("membroker_device_capacity_bytes", "What the claims of all domains must stay within.",
          device, status.capacity);
  out.Add("membroker_device_shared_bytes", "Held by shared buffers.", device, status.shared);
  out.Add("membroker_device_quarantined_bytes", "Memory that the driver failed to release.", device,
          status.quarantined);
  out.Add("membroker_clients", "Clients, detached ones included.", device, status.clients.size());

  Bytes wanted;
  Duration longest{};
  for (const core::WaiterStatus& waiter : status.waiters) {
    wanted += waiter.requested;
    longest = std::max(longest, waiter.waited);
  }
  out.Add("membroker_waiters", "Requests in the queue.", device, status.waiters.size());
  out.Add("membroker_waiting_bytes", "What the requests in the queue ask for.", device, wanted);
  out.Add("membroker_longest_wait_seconds", "The age of the oldest request in the queue, or 0.",
          device, std::chrono::duration<double>(longest).count());
}

void AddDomainGauges(Families& out, const std::string& index, const core::DeviceStatus& status,
                     const std::map<std::string, uint64_t>& refusals) {
  std::map<std::string, uint64_t> jobs;
  std::map<std::string, uint64_t> waiters;
  for (const core::DomainStatus& domain : status.domains) {
    if (!domain.info.job) continue;
    ForDomainAndAncestors(domain.info.name, [&](const std::string& name) { ++jobs[name]; });
  }
  for (const core::WaiterStatus& waiter : status.waiters) {
    ForDomainAndAncestors(waiter.domain, [&](const std::string& name) { ++waiters[name]; });
  }
  for (const core::DomainStatus& domain : status.domains) {
    if (domain.info.job) continue;
    const std::string& name = domain.info.name;
    const MetricLabels labels = {{"device", index}, {"domain", Printable(name)}};
    out.Add("membroker_domain_held_bytes", "Charged to the domain and its children.", labels,
            domain.held);
    out.Add("membroker_domain_cached_bytes", "Idle in its pools and its children's.", labels,
            domain.cached);
    out.Add("membroker_domain_min_bytes", "The domain's guarantee.", labels, domain.min);
    if (!domain.max.unlimited()) {
      out.Add("membroker_domain_max_bytes", "The domain's cap, if it has one.", labels, domain.max);
    }
    out.Add("membroker_domain_jobs", "Jobs below the domain.", labels, jobs[name]);
    out.Add("membroker_domain_waiters", "Its requests in the queue, with its children's.", labels,
            waiters[name]);
    const auto refused = refusals.find(name);
    out.Add("membroker_domain_refusals_total", "Its refused attempts, with its children's.", labels,
            refused == refusals.end() ? 0 : refused->second);
  }
}

}  // namespace

std::vector<prometheus::MetricFamily> ToFamilies(const MetricSnapshot& snapshot) {
  Families out;
  out.Add("membroker_build_info", "Always 1; the label is the daemon's version.",
          {{"version", MEMBROKER_VERSION}}, 1.0);
  out.Add("membroker_start_time_seconds", "When the daemon started, since the Unix epoch.", {},
          static_cast<double>(snapshot.started_ns) / 1e9);
  for (const auto& [ring, count] : snapshot.lost) {
    out.Add("membroker_events_lost_total", "Records overwritten before a follower had read them.",
            {{"ring", Name(ring)}}, count);
  }
  for (size_t i = 0; i < snapshot.devices.size(); ++i) {
    AddDeviceGauges(out, std::to_string(i), snapshot.specs[i], snapshot.devices[i]);
    AddDomainGauges(out, std::to_string(i), snapshot.devices[i], snapshot.refusals[i]);
  }
  return out.Take();
}

}  // namespace mb::server
