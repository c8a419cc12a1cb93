#include "daemon/server/device_set.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "daemon/server/log.h"
#include "daemon/server/wire.h"

namespace mb::server {

absl::Status DeviceSet::Start(std::unique_ptr<device::Device> device, Bytes budget, Backing usual) {
  const auto index = static_cast<DeviceIndex>(running_.size());
  const device::DeviceInfo& info = device->info();
  if (usual == Backing::kVmm && !info.has_vmm) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "device %d (%s) does not support the vmm backing; use --backing ipc", index, info.uuid));
  }
  if (const absl::Status started = device->Start(usual); !started.ok()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "cannot use device %d (%s): %s; make room on it, or leave it out with CUDA_VISIBLE_DEVICES",
        index, info.uuid, started.message()));
  }
  LogInfo(absl::StrFormat("device %d is %s (%s), with a budget of %s out of %s", index, info.uuid,
                          info.name, FormatBytes(budget), FormatBytes(info.total)));

  Running& running = *running_.emplace_back(std::make_unique<Running>(std::move(device)));
  running.description = ToWire(index, info, budget, usual);
  if (info.sampled) {
    OnSample(index, running.worker.Sample(), /*asked=*/false);
    running.sampler.emplace(running.worker, [this, index](const auto& sample, bool asked) {
      loop_.Post([this, index, sample, asked] { OnSample(index, sample, asked); });
    });
  }
  return absl::OkStatus();
}

void DeviceSet::Create(DeviceIndex device, core::OrderId order,
                       const std::vector<core::NewSegment>& segments, Backing backing) {
  running_[device]->worker.Create(
      segments, backing, [this, device, order](const absl::Status& result) {
        if (!result.ok() && !absl::IsResourceExhausted(result)) {
          LogError(absl::StrFormat("device %d: %s", device, result.message()));
        }
        loop_.Post([this, order, result] { broker_.OnCreated(order, result); });
      });
}

void DeviceSet::Release(DeviceIndex device, ChargeId key) {
  running_[device]->worker.Release(key, [this, device, key](const absl::Status& result) {
    if (!result.ok()) {
      LogError(
          absl::StrFormat("device %d: a segment is quarantined: %s", device, result.message()));
    }
    loop_.Post([this, key, result] { broker_.OnReleased(key, result); });
  });
}

void DeviceSet::Sample(DeviceIndex device) {
  if (auto& sampler = running_[device]->sampler) return sampler->Ask();
  loop_.Post([this, device] { broker_.OnSample(device, std::nullopt, /*asked=*/true); });
}

void DeviceSet::ExpectHandover(DeviceIndex device) {
  loop_.Expect();
  running_[device]->worker.Expect();
}

std::optional<device::Access> DeviceSet::Find(ChargeId key) const {
  for (const auto& running : running_) {
    if (std::optional<device::Access> found = running->worker.Find(key)) return found;
  }
  return std::nullopt;
}

void DeviceSet::Export(ChargeId key,
                       const std::function<void(absl::StatusOr<device::Descriptor>)>& done) {
  for (const auto& running : running_) {
    const std::optional<device::Access> found = running->worker.Find(key);
    if (!found || !found->ipc_handle.empty()) continue;
    if (found->descriptor) return done(found->descriptor);
    return running->worker.Export(key, [this, done](absl::StatusOr<device::Descriptor> result) {
      loop_.Post([done, result = std::move(result)] { done(result); });
    });
  }
  done(absl::NotFoundError("the segment has no descriptor"));
}

void DeviceSet::OnSample(DeviceIndex device, const absl::StatusOr<core::DeviceSample>& sample,
                         bool asked) {
  if (!std::exchange(running_[device]->unreadable, !sample.ok()) && !sample.ok()) {
    LogWarning(absl::StrFormat("device %d: cannot read its memory use: %s", device,
                               sample.status().message()));
  }
  broker_.OnSample(device, sample.ok() ? std::optional(*sample) : std::nullopt, asked);
}

}  // namespace mb::server
