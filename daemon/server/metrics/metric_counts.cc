#include "daemon/server/metrics/metric_counts.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <string>
#include <utility>

namespace mb::server {
namespace {

using prometheus::Counter;
using prometheus::Histogram;
using RefusalCause = std::pair<FailureSource, FailureReason>;

std::vector<RefusalCause> RefusalCauses() {
  using Reason = FailureReason;
  std::vector<RefusalCause> causes;
  for (const FailureSource source : {FailureSource::kPhysical, FailureSource::kReservationLimit,
                                     FailureSource::kAllocationLimit}) {
    const bool physical = source == FailureSource::kPhysical;
    for (const Reason reason : {Reason::kNeverFits, Reason::kNoRoom, Reason::kQueued,
                                Reason::kDeadlock, physical ? Reason::kDriver : Reason::kFrozen,
                                physical ? Reason::kUnhealthy : Reason::kMemberLimit}) {
      causes.emplace_back(source, reason);
    }
  }
  return causes;
}

prometheus::Labels RefusalLabels(size_t device, const RefusalCause& cause) {
  return {{"device", std::to_string(device)},
          {"source", Name(cause.first)},
          {"reason", Name(cause.second)}};
}

void ObserveNanos(Histogram& histogram, const std::optional<uint64_t>& nanos) {
  if (nanos) histogram.Observe(static_cast<double>(*nanos) / 1e9);
}

}  // namespace

struct MetricCounts::Series {
  Counter& failure_records;
  Counter& activity_records;
  Counter& from_pool;
  Counter& from_clients;
  Counter& from_buffers;
  Counter& asks;
  Counter& unanswered;
  Counter& spilled;
  Counter& restored;
  Histogram& spill;
  Histogram& restore;
  Histogram& granted_wait;
  Histogram& refused_wait;
  Histogram& grant;
  prometheus::Family<Counter>& refusals;
};

MetricCounts::MetricCounts(size_t devices) : registry_(std::make_unique<prometheus::Registry>()) {
  const auto counters = [this](const char* name, const char* help) {
    return &prometheus::BuildCounter().Name(name).Help(help).Register(*registry_);
  };
  const auto histograms = [this](const char* name, const char* help) {
    return &prometheus::BuildHistogram().Name(name).Help(help).Register(*registry_);
  };
  auto* refusals = counters("membroker_refusals_total", "Refused attempts.");
  auto* records = counters("membroker_events_total", "Records written to a ring.");
  auto* reclaimed = counters("membroker_reclaimed_bytes_total",
                             "Memory taken back from pools, clients and idle shared buffers.");
  auto* asks =
      counters("membroker_reclaim_asks_total", "Times that a client was asked for memory.");
  auto* unanswered =
      counters("membroker_reclaim_unanswered_total", "Asks that a client did not answer in time.");
  auto* moved = counters("membroker_moved_bytes_total", "Memory spilled to the host, or restored.");
  auto* moves = histograms("membroker_move_seconds", "The time that a spill or a restore took.");
  auto* waits = histograms("membroker_wait_seconds", "Time in the queue, of requests that queued.");
  auto* grants =
      histograms("membroker_grant_seconds", "Time from admission until the memory was ready.");
  const Histogram::BucketBoundaries wait_bounds = {0.001, 0.005, 0.025, 0.1, 0.25, 1,  2.5,
                                                   10,    30,    60,    120, 300,  900};
  const Histogram::BucketBoundaries grant_bounds = {1e-5,  1e-4, 2.5e-4, 5e-4, 0.001, 0.0025,
                                                    0.005, 0.01, 0.025,  0.1,  0.5,   2.5};
  const Histogram::BucketBoundaries move_bounds = {0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30};

  for (size_t index = 0; index < devices; ++index) {
    const auto on = [index](prometheus::Labels labels = {}) {
      labels.emplace("device", std::to_string(index));
      return labels;
    };
    Series series{records->Add(on({{"ring", Name(RingKind::kFailures)}})),
                  records->Add(on({{"ring", Name(RingKind::kActivity)}})),
                  reclaimed->Add(on({{"from", "pool"}})),
                  reclaimed->Add(on({{"from", "clients"}})),
                  reclaimed->Add(on({{"from", "buffers"}})),
                  asks->Add(on()),
                  unanswered->Add(on()),
                  moved->Add(on({{"kind", Name(EventKind::kSpill)}})),
                  moved->Add(on({{"kind", Name(EventKind::kRestore)}})),
                  moves->Add(on({{"kind", Name(EventKind::kSpill)}}), move_bounds),
                  moves->Add(on({{"kind", Name(EventKind::kRestore)}}), move_bounds),
                  waits->Add(on({{"outcome", "granted"}}), wait_bounds),
                  waits->Add(on({{"outcome", "refused"}}), wait_bounds),
                  grants->Add(on(), grant_bounds),
                  *refusals};
    for (const RefusalCause& cause : RefusalCauses()) refusals->Add(RefusalLabels(index, cause));
    devices_.push_back(series);
  }
}

MetricCounts::~MetricCounts() = default;

void MetricCounts::Count(RingKind ring, const Event& event) {
  Series& series = devices_[event.device];
  (ring == RingKind::kFailures ? series.failure_records : series.activity_records).Increment();
  if (const auto& failure = event.failure) {
    // Add returns the series that is already there.
    series.refusals.Add(RefusalLabels(event.device, {failure->source, failure->reason}))
        .Increment();
    return ObserveNanos(series.refused_wait, event.waited_ns);
  }
  const auto bytes = static_cast<double>(event.bytes.value_or(Bytes()).count());
  switch (event.kind) {
    case EventKind::kGrant:
      ObserveNanos(series.granted_wait, event.waited_ns);
      return ObserveNanos(series.grant, event.grant_ns);
    case EventKind::kReclaim:
      return series.from_pool.Increment(bytes);
    case EventKind::kBufferEviction:
      return series.from_buffers.Increment(bytes);
    case EventKind::kAsk:
      return series.asks.Increment();
    case EventKind::kAnswer:
      return event.bytes ? series.from_clients.Increment(bytes) : series.unanswered.Increment();
    case EventKind::kSpill:
      series.spilled.Increment(bytes);
      return ObserveNanos(series.spill, event.duration_ns);
    case EventKind::kRestore:
      series.restored.Increment(bytes);
      return ObserveNanos(series.restore, event.duration_ns);
    default:
      return;
  }
}

std::vector<prometheus::MetricFamily> MetricCounts::Collect() const { return registry_->Collect(); }

}  // namespace mb::server
