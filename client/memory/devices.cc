#include "client/memory/devices.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/stream/process_lifetime.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/driver.h"
#include "common/cuda/uuid.h"
#include "membroker/base.h"

namespace mb::memory {
namespace {

absl::StatusOr<std::vector<std::string>> ListGpus() {
  MB_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  stream::ExitGuard::Arm();
  int count = 0;
  MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGetCount(&count), "cuDeviceGetCount"));
  std::vector<std::string> uuids(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGet(&device, ordinal), "cuDeviceGet"));
    MB_ASSIGN_OR_RETURN(uuids[ordinal], driver->Uuid(device));
  }
  return uuids;
}

// By ordinal. The driver fixes the list when it starts, so only a failure is asked about again.
absl::StatusOr<const std::vector<std::string>*> OwnGpus() {
  static std::atomic<const std::vector<std::string>*> listed = nullptr;
  if (const auto* known = listed.load()) return known;
  MB_ASSIGN_OR_RETURN(std::vector<std::string> uuids, ListGpus());
  static const auto* const kept = new std::vector(std::move(uuids));
  return listed = kept;
}

}  // namespace

Devices::Devices(std::shared_ptr<connection::Connection> connection,
                 const v1::AttachResponse& attached)
    : connection_(std::move(connection)),
      daemon_pid_(attached.daemon_pid()),
      has_daemons_pid_(std::cmp_equal(getpid(), daemon_pid_)),
      slots_(attached.devices_size()) {
  for (int i = 0; i < attached.devices_size(); ++i) slots_[i].info = attached.devices(i);
}

bool Devices::on_host() const { return slots_.empty() || info(0).backend() == v1::BACKEND_HOST; }

Backing Devices::backing(DeviceIndex index, SegmentPurpose purpose) const {
  const v1::Device& device = info(index);
  const bool ipc_fails = !on_host() && has_daemons_pid_;
  const bool vmm = ipc_fails || device.backing() == v1::BACKING_VMM ||
                   (device.backing() == v1::BACKING_AUTO && purpose != SegmentPurpose::kBuffer);
  return vmm && device.has_vmm() ? Backing::kVmm : Backing::kIpc;
}

absl::StatusOr<DeviceIndex> Devices::CheckIndex(int index) const {
  if (index >= 0 && std::cmp_less(index, count())) return index;
  return absl::InvalidArgumentError(
      absl::StrFormat("there is no device %d; the daemon has %d, numbered from 0", index, count()));
}

absl::StatusOr<DeviceIndex> Devices::Resolve(int device) const {
  if (device >= MEMBROKER_DAEMON_DEVICE(0)) return CheckIndex(device - MEMBROKER_DAEMON_DEVICE(0));
  if (on_host()) return CheckIndex(device);
  MB_ASSIGN_OR_RETURN(const auto* own, OwnGpus());
  if (device >= 0 && std::cmp_less(device, own->size())) return FindUuid((*own)[device]);
  return absl::InvalidArgumentError(absl::StrFormat(
      "there is no device %d; this process sees %d, numbered from 0 (check CUDA_VISIBLE_DEVICES)",
      device, own->size()));
}

absl::StatusOr<DeviceIndex> Devices::FindUuid(const std::string& uuid) const {
  for (DeviceIndex index = 0; index < count(); ++index) {
    if (SameUuid(info(index).uuid(), uuid)) return index;
  }
  return absl::NotFoundError(absl::StrFormat(
      "the daemon has no device %s; `membroker status` lists those that it has", Quote(uuid)));
}

absl::StatusOr<int> Devices::OrdinalOf(DeviceIndex index) const {
  if (on_host()) return index;
  const auto own = OwnGpus();
  if (own.ok()) {
    const std::vector<std::string>& uuids = **own;
    const auto found = std::find_if(uuids.begin(), uuids.end(), [&](const std::string& uuid) {
      return SameUuid(uuid, info(index).uuid());
    });
    if (found != uuids.end()) return found - uuids.begin();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "this process cannot see device %d (%s); %s", index, Printable(info(index).uuid()),
      own.ok() ? "add it to CUDA_VISIBLE_DEVICES" : own.status().message()));
}

absl::StatusOr<std::vector<DeviceIndex>> Devices::Visible() const {
  std::vector<DeviceIndex> visible;
  absl::Status hidden = absl::NotFoundError("the daemon has no devices");
  for (DeviceIndex index = 0; index < count(); ++index) {
    hidden = OrdinalOf(index).status();
    if (hidden.ok()) visible.push_back(index);
  }
  if (visible.empty()) return hidden;
  return visible;
}

absl::StatusOr<Mapper*> Devices::Open(DeviceIndex index) {
  Slot& slot = slots_[index];
  const std::lock_guard lock(slot.mutex);
  if (slot.mapper) return slot.mapper.get();
  if (on_host()) {
    slot.mapper = Mapper::ForHost(connection_);
  } else if (has_daemons_pid_ && !info(index).has_vmm()) {
    return SamePidError(daemon_pid_);
  } else {
    MB_ASSIGN_OR_RETURN(const int ordinal, OrdinalOf(index));
    MB_ASSIGN_OR_RETURN(slot.mapper, Mapper::ForCuda(connection_, ordinal, daemon_pid_));
  }
  return slot.mapper.get();
}

}  // namespace mb::memory
