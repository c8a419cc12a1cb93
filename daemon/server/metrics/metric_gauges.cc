#include "daemon/server/metrics/metric_gauges.h"

#include <chrono>
#include <limits>
#include <utility>

#include "common/base/text.h"
#include "proto/convert.h"

namespace mb::server {
namespace {

using google::protobuf::FieldDescriptor;
using MetricLabels = std::vector<prometheus::ClientMetric::Label>;

// Gathers samples into their families. A name that ends in "_total" is a counter's.
class Families {
 public:
  void Add(const std::string& name, const std::string& help, const MetricLabels& labels,
           double value) {
    const auto [entry, fresh] = families_.try_emplace(name);
    if (fresh) {
      using Type = prometheus::MetricType;
      entry->second = {name, help, name.ends_with("_total") ? Type::Counter : Type::Gauge};
    }
    entry->second.metric.push_back({.label = labels, .counter = {value}, .gauge = {value}});
  }
  void Add(const std::string& name, const std::string& help, const MetricLabels& labels,
           uint64_t count) {
    Add(name, help, labels, static_cast<double>(count));
  }
  void Add(const std::string& name, const std::string& help, const MetricLabels& labels,
           Bytes size) {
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

// NaN for a field that is no number.
double NumberIn(const google::protobuf::Message& message, const FieldDescriptor* field) {
  const google::protobuf::Reflection& read = *message.GetReflection();
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return read.GetBool(message, field) ? 1 : 0;
    case FieldDescriptor::CPPTYPE_INT32:
      return read.GetInt32(message, field);
    case FieldDescriptor::CPPTYPE_UINT32:
      return read.GetUInt32(message, field);
    case FieldDescriptor::CPPTYPE_UINT64:
      return static_cast<double>(read.GetUInt64(message, field));
    default:
      return std::numeric_limits<double>::quiet_NaN();
  }
}

// Adds a sample for each field of `message` that has the option `metric`, unless it is absent.
void AddDeclaredMetrics(Families& out, const google::protobuf::Message& message,
                        const MetricLabels& labels) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    if (!field->options().HasExtension(v1::metric)) continue;
    if (field->has_presence() && !message.GetReflection()->HasField(message, field)) continue;
    const v1::Metric& metric = field->options().GetExtension(v1::metric);
    out.Add(metric.name(), metric.help(), labels, NumberIn(message, field));
  }
}

void AddDeviceGauges(Families& out, const std::string& index, const core::DeviceSpec& spec,
                     const v1::DeviceStatus& status, Duration longest_wait) {
  const MetricLabels device = {{"device", index}};
  out.Add("membroker_device_info", "Always 1; the labels say which GPU an index is.",
          {{"device", index}, {"uuid", Printable(spec.uuid)}}, 1.0);
  out.Add("membroker_device_healthy", "1 if the device can grant memory, else 0.", device,
          status.unhealthy().empty() ? 1.0 : 0.0);
  for (const auto& [state, size] : {std::pair{"held", status.held_bytes()},
                                    {"cached", status.cached_bytes()},
                                    {"unmanaged", status.unmanaged_bytes()},
                                    {"free", status.free_bytes()}}) {
    out.Add("membroker_device_bytes", "The device's memory; the states add up to its size.",
            {{"device", index}, {"state", state}}, size);
  }
  out.Add("membroker_device_size_bytes", "All of the device's memory.", device, spec.total);
  out.Add("membroker_device_budget_bytes", "What the daemon may hand out.", device, spec.budget);
  AddDeclaredMetrics(out, status, device);
  out.Add("membroker_clients", "Clients, detached ones included.", device,
          static_cast<uint64_t>(status.clients_size()));

  Bytes unmovable;
  for (const v1::ClientStatus& client : status.clients())
    unmovable += Bytes(client.unmovable_bytes());
  out.Add("membroker_device_unmovable_bytes", "Held by clients, and cannot be spilled.", device,
          unmovable);

  Bytes wanted;
  for (const v1::WaiterStatus& waiter : status.waiters()) wanted += Bytes(waiter.requested_bytes());
  out.Add("membroker_waiters", "Requests in the queue.", device,
          static_cast<uint64_t>(status.waiters_size()));
  out.Add("membroker_waiting_bytes", "What the requests in the queue ask for.", device, wanted);
  out.Add("membroker_longest_wait_seconds", "The age of the oldest request in the queue, or 0.",
          device, std::chrono::duration<double>(longest_wait).count());
}

void AddDomainGauges(Families& out, const std::string& index, const v1::DeviceStatus& status,
                     const std::map<std::string, uint64_t>& refusals) {
  std::map<std::string, uint64_t> jobs;
  std::map<std::string, uint64_t> waiters;
  for (const v1::DomainStatus& domain : status.domains()) {
    if (!domain.job()) continue;
    ForDomainAndAncestors(domain.name(), [&](const std::string& name) { ++jobs[name]; });
  }
  for (const v1::WaiterStatus& waiter : status.waiters()) {
    ForDomainAndAncestors(waiter.domain(), [&](const std::string& name) { ++waiters[name]; });
  }
  for (const v1::DomainStatus& domain : status.domains()) {
    if (domain.job()) continue;
    const std::string& name = domain.name();
    const MetricLabels labels = {{"device", index}, {"domain", Printable(name)}};
    AddDeclaredMetrics(out, domain, labels);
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
  const v1::GetStatusResponse& node = snapshot.status;
  out.Add("membroker_host_bytes", "The host memory of clients' spilled data and kept copies.", {},
          node.host_bytes());
  out.Add("membroker_host_kept_bytes", "Copies whose originals are on a device too.", {},
          node.host_kept_bytes());
  out.Add("membroker_host_budget_bytes", "What spilling may take of the host; 0 if it is off.", {},
          node.host_budget_bytes());
  for (const auto& [ring, count] : snapshot.lost) {
    out.Add("membroker_events_lost_total", "Records overwritten before a follower had read them.",
            {{"ring", Name(ring)}}, count);
  }
  for (int i = 0; i < snapshot.status.devices_size(); ++i) {
    const v1::DeviceStatus& status = snapshot.status.devices(i);
    AddDeviceGauges(out, std::to_string(i), snapshot.specs[i], status, snapshot.longest_waits[i]);
    AddDomainGauges(out, std::to_string(i), status, snapshot.refusals[i]);
  }
  return out.Take();
}

}  // namespace mb::server
