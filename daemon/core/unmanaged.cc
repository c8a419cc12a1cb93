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
  Progress& progress = devices_[device];
  if (sample) Apply(device, progress.latest = *sample);
  if (asked && progress.done < progress.wanted && ++progress.done < progress.wanted) {
    world_.effects.Sample(device);
  }
  std::erase_if(progress.unseen, [&](const auto& process) {
    return Arrived(device, process.first) || Lists(world_.devices[device], process.second);
  });
  UpdateUsable(device);
}

void Unmanaged::Reconsider() {
  for (DeviceIndex device = 0; device < devices_.size(); ++device) {
    Apply(device, devices_[device].latest);
    UpdateUsable(device);
  }
}

// What a process took from the driver under its reservations is on the ledger already. The highest
// reservation since the last sample counts, so that a race under-reports rather than refuses.
void Unmanaged::Apply(DeviceIndex index, const DeviceSample& sample) {
  Device& device = world_.devices[index];
  std::map<uint32_t, Bytes> reserved;
  std::map<uint32_t, Bytes> inherited_by;
  Bytes all_reserved;
  for (Stake* stake : device.stakes) {
    const Bytes high = std::exchange(stake->reserved_high, stake->reserved);
    if (!high.zero()) reserved[PeerOf(*stake->client).pid] += high;
    all_reserved += high;
    if (!stake->inherited.zero()) inherited_by[PeerOf(*stake->client).pid] += stake->inherited;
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
  // The memory that an earlier daemon made has lost its owner. What the driver does not leave
  // unlisted, it lists under those who map it.
  const Bytes inherited =
      std::max(std::exchange(device.inherited_high, device.inherited), device.inherited);
  Bytes listed = inherited - unlisted;
  for (ProcessUse& use : device.unmanaged_by_process) {
    const auto found = inherited_by.find(use.pid);
    if (found == inherited_by.end()) continue;
    const Bytes own = std::min({listed, found->second, use.bytes - device.spec.context});
    use.bytes -= own;
    listed -= own;
  }
  std::stable_sort(device.unmanaged_by_process.begin(), device.unmanaged_by_process.end(),
                   [](const ProcessUse& a, const ProcessUse& b) { return a.bytes > b.bytes; });
  // The total and the list are read one after the other, so what a process frees between the two
  // looks like a stranger's memory. A rise that reservations can explain must show twice.
  const Bytes rise = unlisted - std::exchange(devices_[index].unlisted, unlisted);
  managed += std::min(rise, all_reserved - managed);
  device.unmanaged =
      std::min(sample.used - managed - inherited - device.quarantined, device.spec.total);
}

}  // namespace mb::core
