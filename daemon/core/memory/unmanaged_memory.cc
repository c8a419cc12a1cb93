#include "daemon/core/memory/unmanaged_memory.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>
#include <utility>

#include "daemon/core/model/allotments.h"

namespace mb::core {
namespace {

void NoteStopped(const Device& device, const DeviceSample& sample) {
  std::set<uint32_t> stopped;
  for (const ProcessUse& use : sample.processes) {
    if (use.stopped) stopped.insert(use.pid);
  }
  for (ClientDeviceState* spiller : device.spillers) {
    spiller->spill.stopped = stopped.contains(PeerOf(*spiller->client).pid);
  }
}

bool Lists(const Device& device, uint32_t pid) {
  return std::any_of(device.unmanaged_by_process.begin(), device.unmanaged_by_process.end(),
                     [pid](const ProcessUse& use) { return use.pid == pid; });
}

// Whether `account` or a domain below it has a guarantee that is likely to be used through the
// library. Jobs of `membroker run` and of schedulers get their memory from the driver themselves.
bool HasLibraryGuarantee(const Account& account) {
  const Domain* domain = account.domain();
  if (account.guarantee().zero()) return false;
  if (domain != nullptr && (domain->made_by_run || IsAllotted(*domain))) return false;
  return !account.min().zero() || std::ranges::any_of(account.children(), [](const Account* child) {
    return HasLibraryGuarantee(*child);
  });
}

Bytes ListedContexts(const Device& device) {
  Bytes contexts;
  for (const ProcessUse& use : device.unmanaged_by_process) {
    contexts += std::min(use.bytes, device.spec.context);
  }
  return contexts;
}

// Apply() counts the first DeviceSpec::context bytes of a process under `membroker run` as its
// context, so a smaller context seems to grow when the process begins to allocate. Returns how much
// of that is still to come for jobs with a declared peak, which must not count on that room.
Bytes ContextGrowthUnderPeaks(const Device& device) {
  std::map<uint32_t, Bytes> growth;  // By pid.
  for (const ClientDeviceState* other : device.clients) {
    if (!other->client->domain->made_by_run || !IsWithinDeclaredPeak(other->account, Bytes()))
      continue;
    growth[PeerOf(*other->client).pid] = device.spec.context;
  }
  if (growth.empty()) return {};
  for (const ProcessUse& use : EstimateUnmanagedByProcess(device)) {
    if (growth.contains(use.pid)) growth[use.pid] -= use.bytes;
  }
  Bytes sum;
  for (const auto& [pid, bytes] : growth) sum += bytes;
  return sum;
}

}  // namespace

std::vector<ProcessUse> EstimateUnmanagedByProcess(const Device& device) {
  if (!device.unmanaged_by_process.empty()) return device.unmanaged_by_process;
  std::vector<ProcessUse> uses;
  std::unordered_set<uint32_t> pids;
  Bytes left = device.unmanaged;
  for (const ClientDeviceState* client_device : device.clients) {
    const Client& client = *client_device->client;
    const Bytes context = std::min(left, device.spec.context);
    if (context.zero() || !pids.insert(PeerOf(client).pid).second) continue;
    uses.push_back({.pid = PeerOf(client).pid, .bytes = context, .domain = client.domain->name});
    left -= context;
  }
  return uses;
}

uint64_t UnmanagedMemory::Refresh(DeviceIndex device) {
  if (!state_.devices[device].spec.sampled) return 0;
  Progress& progress = devices_[device];
  progress.asked = state_.now;
  if (progress.wanted > progress.done) return progress.wanted = progress.done + 2;
  state_.effects.Sample(device);
  return ++progress.wanted;
}

uint64_t UnmanagedMemory::RefreshBy(DeviceIndex device, Instant deadline) {
  const Duration interval = state_.settings.timing.sample_interval;
  const bool has_time = deadline > state_.now + 2 * interval;
  return has_time && state_.now < devices_[device].asked + interval ? 0 : Refresh(device);
}

void UnmanagedMemory::OnUsageQuery(const ClientDeviceState& client_device) {
  const DeviceAccount& root = state_.devices[client_device.device].account;
  if (client_device.peak.zero() && root.usable() < root.budget()) {
    RefreshBy(client_device.device, kNever);
  }
}

void UnmanagedMemory::OnNewProcess(DeviceIndex device, uint32_t pid) {
  if (!state_.devices[device].spec.sampled || Lists(state_.devices[device], pid)) return;
  devices_[device].unseen[pid] = {.sample = Refresh(device)};
  UpdateUsable(device);
}

void UnmanagedMemory::KeepRoomForContext(DeviceIndex device, uint32_t pid) {
  if (!state_.devices[device].spec.sampled) return;
  devices_[device].unseen[pid] = {.not_before =
                                      state_.now + state_.settings.timing.sample_interval};
  UpdateUsable(device);
}

void UnmanagedMemory::ForgetExpectedContext(DeviceIndex device, uint32_t pid) {
  if (devices_[device].unseen.erase(pid) > 0) UpdateUsable(device);
}

void UnmanagedMemory::UpdateUsable(DeviceIndex index) {
  Device& device = state_.devices[index];
  const Bytes expected =
      device.spec.context * devices_[index].unseen.size() + devices_[index].context_growth;
  state_.ledger.SetUsable(
      device.account, device.spec.total - device.spec.driver_margin - device.unmanaged - expected);
}

void UnmanagedMemory::OnSample(DeviceIndex device, const std::optional<DeviceSample>& sample,
                               bool asked) {
  Progress& progress = devices_[device];
  if (sample) Apply(device, progress.latest = *sample);
  if (asked && progress.done < progress.wanted && ++progress.done < progress.wanted) {
    state_.effects.Sample(device);
  }
  std::erase_if(progress.unseen, [&](const auto& process) {
    const auto& [pid, context] = process;
    return (SampleArrived(device, context.sample) && state_.now >= context.not_before) ||
           Lists(state_.devices[device], pid);
  });
  // Without room of its own, the daemon's context would take that of a guarantee.
  DeviceAccount& root = state_.devices[device].account;
  state_.ledger.ReserveDaemonContext(
      root, progress.latest.lacks_daemon_context && HasLibraryGuarantee(root));
  UpdateUsable(device);
}

void UnmanagedMemory::ReapplyLatestSamples() {
  for (DeviceIndex device = 0; device < devices_.size(); ++device) {
    Apply(device, devices_[device].latest);
    UpdateUsable(device);
  }
}

// What a process took from the driver under its reservations is on the ledger already. The highest
// reservation since the last sample counts, so that a race under-reports rather than refuses.
void UnmanagedMemory::Apply(DeviceIndex index, const DeviceSample& sample) {
  Device& device = state_.devices[index];
  std::map<uint32_t, Bytes> reserved;
  std::map<uint32_t, Bytes> inherited_by;
  Bytes all_reserved;
  for (ClientDeviceState* client_device : device.clients) {
    const Bytes high =
        std::exchange(reserved_high_[client_device->account], client_device->reserved);
    if (!high.zero()) reserved[PeerOf(*client_device->client).pid] += high;
    all_reserved += high;
    if (!client_device->inherited.zero())
      inherited_by[PeerOf(*client_device->client).pid] += client_device->inherited;
  }
  NoteStopped(device, sample);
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
    if (use.bytes > own) device.unmanaged_by_process.emplace_back(use).bytes -= own;
  }
  // The driver no longer lists memory that an earlier daemon made under that daemon. It leaves it
  // unlisted, or lists it under the processes that map it.
  const Bytes inherited =
      std::max(std::exchange(devices_[index].inherited_high, device.inherited), device.inherited);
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
  // A spill frees memory all the time, so a sample that was taken during one does not count as a
  // showing.
  const bool moving =
      std::exchange(devices_[index].spill_steps, device.spill_steps) != device.spill_steps ||
      std::any_of(device.spillers.begin(), device.spillers.end(),
                  [](const ClientDeviceState* spiller) { return IsUnderWay(spiller->spill); });
  const Bytes rise = unlisted - devices_[index].unlisted;
  devices_[index].unlisted = moving ? unlisted - rise : unlisted;
  managed += std::min(rise, all_reserved - managed);
  // A process that is growing fast may have more in the list than the total shows.
  // That must not hide its context.
  const Bytes most = std::min(sample.used - inherited - device.quarantined, device.spec.total);
  const Bytes unmanaged = std::max(most - managed, std::min(ListedContexts(device), most));
  // Without a list, the highest reservations of one that left and one that came hide all the rest.
  device.unmanaged =
      moving && sample.processes.empty() ? std::max(unmanaged, device.unmanaged) : unmanaged;
  devices_[index].context_growth = ContextGrowthUnderPeaks(device);
}

}  // namespace mb::core
