#include "client/memory/idle_memory.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/base/text.h"

namespace mb::memory {
namespace {

void Describe(const heap::HeapReport& heap, v1::HeapReport& out) {
  out.set_segments(heap.segments);
  out.set_reserved_bytes(heap.usage.reserved_current.count());
  out.set_peak_reserved_bytes(heap.usage.reserved_high.count());
  out.set_used_bytes(heap.usage.used_current.count());
  out.set_peak_used_bytes(heap.usage.used_high.count());
  out.set_graph_bytes(heap.graph.count());
  out.set_quarantined_bytes(heap.quarantined.count());
  for (const heap::MemberReport& member : heap.members) {
    v1::MemberReport& line = *out.add_members();
    line.set_id(member.id);
    line.set_name(Printable(member.name));
    if (!member.max.unlimited()) line.set_max_bytes(member.max.count());
    line.set_used_bytes(member.used.count());
    line.set_peak_used_bytes(member.peak_used.count());
    line.set_refusals(member.refusals);
  }
}

}  // namespace

void IdleMemory::AddHeap(DeviceIndex device, std::weak_ptr<heap::Reclaimable> heap) {
  const std::lock_guard lock(mutex_);
  std::erase_if(heaps_, [](const Entry& entry) { return entry.heap.expired(); });
  heaps_.push_back({device, std::move(heap)});
}

stream::ParkedQueue IdleMemory::parked() {
  const std::lock_guard lock(mutex_);
  if (!parked_) parked_.emplace();
  return *parked_;
}

absl::Status IdleMemory::CountFree(DeviceIndex device, Bytes bytes,
                                   absl::FunctionRef<absl::Status()> send) {
  begun_[device] += bytes.count();
  const absl::Cleanup count = [&] { freed_[device] += bytes.count(); };
  return send();
}

std::optional<stream::ParkedQueue> IdleMemory::ParkedIfAny() {
  const std::lock_guard lock(mutex_);
  return parked_;
}

std::vector<std::shared_ptr<heap::Reclaimable>> IdleMemory::HeapsOn(DeviceIndex device) {
  std::vector<std::shared_ptr<heap::Reclaimable>> heaps;
  const std::lock_guard lock(mutex_);
  for (const Entry& entry : heaps_) {
    if (entry.device == device) heaps.push_back(entry.heap.lock());
  }
  std::erase(heaps, nullptr);
  return heaps;
}

bool IdleMemory::Collect() {
  const std::optional<stream::ParkedQueue> parked = ParkedIfAny();
  return parked && parked->SweepIncludingBlocking();
}

void IdleMemory::GiveIdle(DeviceIndex device, Bytes wanted) {
  const uint64_t mark = freed(device);
  Collect();
  for (const auto& heap : HeapsOn(device)) {
    const Bytes missing = wanted - FreedSince(device, mark);
    if (!missing.zero()) heap->Trim(missing, /*wait=*/false);
  }
}

void IdleMemory::GiveAll(DeviceIndex device) {
  // Parked payloads may hold blocks, which keep their segments from being idle.
  if (const std::optional<stream::ParkedQueue> parked = ParkedIfAny()) parked->Drain();
  for (const auto& heap : HeapsOn(device)) heap->Trim(Bytes::Unlimited(), /*wait=*/true);
}

void IdleMemory::WatchIdle(DeviceIndex device, const std::function<void()>& wake) {
  for (const auto& heap : HeapsOn(device)) heap->WatchIdle(wake);
}

v1::ClientReport IdleMemory::Report() {
  v1::ClientReport report;
  for (DeviceIndex device = 0; device < freed_.size(); ++device) {
    for (const auto& heap : HeapsOn(device)) {
      v1::HeapReport& out = *report.add_heaps();
      out.set_device(device);
      Describe(heap->Report(), out);
    }
  }
  if (const std::optional<stream::ParkedQueue> parked = ParkedIfAny()) {
    const stream::ParkedCounters counters = parked->Counters();
    report.set_parked(counters.parked);
    report.set_parked_bytes(counters.parked_bytes.count());
    report.set_leaked(counters.leaked);
    report.set_leaked_bytes(counters.leaked_bytes.count());
    report.set_submissions(counters.submissions);
  }
  return report;
}

}  // namespace mb::memory
