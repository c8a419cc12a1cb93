#include "daemon/core/unmanaged.h"

#include <algorithm>
#include <map>
#include <utility>

namespace mb::core {
namespace {

// The device is also sampled this often without being asked.
constexpr Duration kSampleInterval = std::chrono::seconds(1);

bool Lists(const Device& device, uint32_t pid) {
  return std::any_of(device.unmanaged_by_process.begin(), device.unmanaged_by_process.end(),
                     [pid](const ProcessUse& use) { return use.pid == pid; });
}

}  // namespace

uint64_t Unmanaged::Refresh(DeviceIndex device) {
  if (!world_.devices[device].spec.sampled) return 0;
  Progress& progress = devices_[device];
  progress.asked = world_.now;
  if (progress.wanted > progress.done) return progress.wanted = progress.done + 2;
  world_.effects.Sample(device);
  return ++progress.wanted;
}

uint64_t Unmanaged::RefreshBy(DeviceIndex device, Instant deadline) {
  const bool has_time = deadline > world_.now + 2 * kSampleInterval;
  return has_time && world_.now < devices_[device].asked + kSampleInterval ? 0 : Refresh(device);
}

void Unmanaged::OnNewProcess(DeviceIndex device, uint32_t pid) {
  if (!world_.devices[device].spec.sampled || Lists(world_.devices[device], pid)) return;
  devices_[device].unseen.emplace_back(Refresh(device), pid);
  UpdateUsable(device);
}

void Unmanaged::UpdateUsable(DeviceIndex index) {
  Device& device = world_.devices[index];
  const Bytes expected = device.spec.context * devices_[index].unseen.size();
  world_.ledger.SetUsable(device.account, device.spec.total - device.unmanaged - expected);
}

void Unmanaged::OnSample(DeviceIndex device, const std::optional<DeviceSample>& sample,
                         bool asked) {
  if (sample) Apply(device, *sample);
  Progress& progress = devices_[device];
  if (asked && progress.done < progress.wanted && ++progress.done < progress.wanted) {
    world_.effects.Sample(device);
  }
  std::erase_if(progress.unseen, [&](const auto& process) {
    return Arrived(device, process.first) || Lists(world_.devices[device], process.second);
  });
  UpdateUsable(device);
}

// What a process took from the driver under its reservations is on the ledger already. The highest
// reservation since the last sample counts, so that a race under-reports rather than refuses.
void Unmanaged::Apply(DeviceIndex index, const DeviceSample& sample) {
  Device& device = world_.devices[index];
  std::map<uint32_t, Bytes> reserved;
  Bytes all_reserved;
  for (Stake* stake : device.stakes) {
    const Bytes high = std::exchange(stake->reserved_high, stake->reserved);
    if (!high.zero()) reserved[PeerOf(*stake->client).pid] += high;
    all_reserved += high;
  }
  Bytes managed = sample.processes.empty() ? all_reserved : Bytes();
  Bytes unlisted = sample.used;
  device.unmanaged_by_process.clear();
  for (const ProcessUse& use : sample.processes) {
    const auto found = reserved.find(use.pid);
    const Bytes own = found == reserved.end()
                          ? Bytes()
                          : std::min(found->second, use.bytes - device.spec.context);
    managed += own;
    unlisted -= use.bytes;
    if (use.bytes > own) device.unmanaged_by_process.push_back({use.pid, use.bytes - own});
  }
  std::stable_sort(device.unmanaged_by_process.begin(), device.unmanaged_by_process.end(),
                   [](const ProcessUse& a, const ProcessUse& b) { return a.bytes > b.bytes; });
  // The total and the list are read one after the other, so what a process frees between the two
  // looks like a stranger's memory. A rise that reservations can explain must show twice.
  const Bytes rise = unlisted - std::exchange(devices_[index].unlisted, unlisted);
  managed += std::min(rise, all_reserved - managed);
  device.unmanaged = std::min(sample.used - managed - device.quarantined, device.spec.total);
}

}  // namespace mb::core
