#include "daemon/server/devices/device_set.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/cuda/hardware.h"
#include "daemon/base/log.h"
#include "daemon/server/devices/gpu_discovery.h"
#include "daemon/server/rpc/wire.h"

namespace mb::server {
namespace {

void LogQuarantine(DeviceIndex device, const absl::Status& cause) {
  LogError(absl::StrFormat("device %d: a segment is quarantined: %s", device, cause.message()));
}

absl::Status UnhealthyError(DeviceIndex device, const std::string& trouble) {
  return absl::InternalError(absl::StrFormat("device %d is unhealthy: %s", device, trouble));
}

// One error may be an accident, so it only calls for a probe.
bool NeedsProbe(const absl::Status& result) {
  return !result.ok() && !absl::IsResourceExhausted(result);
}

// The backing with which the daemon starts and probes a device. Only ipc needs a context.
Backing DefaultBacking(const membroker::v1::Device& device) {
  const bool vmm = device.backing() != membroker::v1::BACKING_IPC && device.has_vmm();
  return vmm ? Backing::kVmm : Backing::kIpc;
}

}  // namespace

absl::Status DeviceSet::Start(std::unique_ptr<device::Device> device, Bytes budget,
                              BackingPolicy policy) {
  const auto index = static_cast<DeviceIndex>(running_.size());
  const device::DeviceInfo& info = device->info();
  if (policy == BackingPolicy::kVmm && !info.has_vmm) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "device %d (%s) does not support the vmm backing; use --backing auto", index, info.uuid));
  }
  LogInfo(absl::StrFormat("device %d is %s (%s), with a budget of %s out of %s", index, info.uuid,
                          info.name, FormatBytes(budget), FormatBytes(info.total)));

  const auto stranded = [this, index](const core::NewSegment& segment, const absl::Status& cause) {
    LogQuarantine(index, cause);
    loop_.Post([this, index, segment] { broker_.OnRollbackFailed(index, segment); });
  };
  // Most integrated GPUs lack CUDA IPC.
  if (policy == BackingPolicy::kAuto && info.integrated && info.has_vmm) {
    policy = BackingPolicy::kVmm;
  }
  running_.push_back(
      std::make_unique<RunningDevice>(std::move(device), stranded, driver_timeout_, policy));
  running_.back()->description = ToWire(index, info, budget, policy);
  StartOrProbe(index);
  return absl::OkStatus();
}

absl::Status DeviceSet::AwaitStart() {
  const auto all = [this](auto holds) {
    return std::all_of(running_.begin(), running_.end(), holds);
  };
  if (!all([](const auto& one) { return one->device->info().backend == device::Backend::kHost; })) {
    CheckHealth();
  }
  loop_.Run([&] {
    const auto settled = [](const auto& one) {
      return one->checks_running == 0 || one->health.hung();
    };
    if (!all(settled) && !StopIsPending()) {
      return After(SystemClock().Now(), std::chrono::milliseconds(20));
    }
    loop_.Stop();
    return Instant();
  });
  if (all([](const auto& one) { return !one->health.started() && one->checks_running == 0; })) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "cannot use device 0 (%s): %s; see `nvidia-smi`, and make room on it if it is full",
        description(0).uuid(), running_[0]->health.trouble()));
  }
  starting_ = false;
  for (DeviceIndex device = 0; device < running_.size(); ++device) PublishHealth(device);
  return absl::OkStatus();
}

void DeviceSet::StartOrProbe(DeviceIndex device, EventLoop::Task then) {
  RunningDevice& running = *running_[device];
  ++running.checks_running;
  const bool started = running.health.started();
  const auto done = [this, &running, device, started,
                     then = std::move(then)](const absl::Status& result) {
    loop_.Post([this, &running, device, started, then, result] {
      --running.checks_running;
      started ? running.health.OnProbe(result, ResetSteps(running.description.uuid()))
              : OnStarted(device, result);
      PublishHealth(device);
      if (then) then();
    });
  };
  if (started) return running.worker.Probe(DefaultBacking(running.description), done);
  const auto sampled = [this, device](const absl::StatusOr<core::DeviceSample>& sample) {
    loop_.Post([this, device, sample] { OnSample(device, sample, /*asked=*/false); });
  };
  running.worker.Start(DefaultBacking(running.description), sampled, done);
}

void DeviceSet::OnStarted(DeviceIndex device, const absl::Status& result) {
  RunningDevice& running = *running_[device];
  running.health.OnStart(result);
  if (!result.ok() || !running.device->info().sampled) return;
  if (running.unreadable) StartOrProbe(device);
  running.sampler.emplace(
      running.worker, broker_.timing().sample_interval,
      [this, device](const auto& sample, bool asked) {
        loop_.Post([this, device, sample, asked] { OnSample(device, sample, asked); });
      });
}

void DeviceSet::FollowComputeMode(DeviceIndex device) {
  RunningDevice& running = *running_[device];
  const device::ContextRule rule = running.device->context_rule();
  if (rule == device::ContextRule::kForbiddenButHeld) broker_.EmptyPools(device);
  const bool allowed = rule == device::ContextRule::kAllowed;
  if (std::exchange(running.context_allowed, allowed) == allowed) return;
  const BackingPolicy policy =
      allowed || !running.description.has_vmm() ? running.policy : BackingPolicy::kVmm;
  running.description.set_backing(static_cast<membroker::v1::Backing>(policy));
  LogInfo(absl::StrFormat("device %d is in %s", device,
                          allowed ? "the default compute mode again"
                                  : "exclusive-process or prohibited mode, so the daemon keeps no "
                                    "context on it and makes no ipc segments"));
}

void DeviceSet::CheckHealth() {
  for (DeviceIndex device = 0; device < running_.size(); ++device) {
    RunningDevice& running = *running_[device];
    running.health.Observe(running.worker.CurrentCalls());
    if (!starting_ && running.health.failed() && running.checks_running == 0) StartOrProbe(device);
    PublishHealth(device);
  }
  loop_.PostAfter(DeviceHealth::ObserveInterval(driver_timeout_), [this] { CheckHealth(); });
}

void DeviceSet::PublishHealth(DeviceIndex device) {
  RunningDevice& running = *running_[device];
  if (starting_ || running.trouble == running.health.trouble()) return;
  running.trouble = running.health.trouble();
  broker_.OnDeviceHealth(device, running.trouble, running.health.hung());
  if (running.trouble.empty()) return LogInfo(absl::StrFormat("device %d works again", device));
  const absl::Status error = UnhealthyError(device, running.trouble);
  LogError(std::string(error.message()));
  if (running.health.hung()) return;  // The exports are answered when the hang ends.
  for (const auto& [number, done] : std::exchange(running.exports, {})) done(error);
}

void DeviceSet::Create(DeviceIndex device, core::OrderId order,
                       const std::vector<core::NewSegment>& segments, Backing backing) {
  RunningDevice& running = *running_[device];
  const bool on_gpu = running.device->info().backend == device::Backend::kCuda;
  // The tickets follow, and a heap that grows soon asks again.
  if (backing == Backing::kVmm) ExpectHandover(device);
  running.worker.Create(
      segments, backing, [this, device, order, on_gpu](const absl::Status& result) {
        const auto tell = [this, order, result] { broker_.OnCreated(order, result); };
        if (!NeedsProbe(result)) return loop_.Post(tell);
        LogError(absl::StrFormat("device %d: %s", device, result.message()));
        // If the device turns out to be lost, the request is refused for that.
        on_gpu ? loop_.Post([this, device, tell] { StartOrProbe(device, tell); })
               : loop_.Post(tell);
      });
}

void DeviceSet::Release(DeviceIndex device, ChargeId key, device::Descriptor inherited) {
  const auto done = [this, device, key](const absl::Status& result) {
    if (!result.ok()) LogQuarantine(device, result);
    loop_.Post([this, key, result] { broker_.OnReleased(key, result); });
  };
  running_[device]->worker.Release(key, std::move(inherited), done);
}

void DeviceSet::Sample(DeviceIndex device) {
  if (auto& sampler = running_[device]->sampler) return sampler->RequestSample();
  loop_.Post([this, device] { broker_.OnSample(device, std::nullopt, /*asked=*/true); });
}

void DeviceSet::ExpectHandover(DeviceIndex device) {
  loop_.ExpectWork();
  running_[device]->worker.ExpectWork();
}

std::optional<device::SegmentHandle> DeviceSet::Find(ChargeId key) const {
  for (const auto& running : running_) {
    if (std::optional<device::SegmentHandle> found = running->worker.Find(key)) return found;
  }
  return std::nullopt;
}

void DeviceSet::Export(ChargeId key,
                       const std::function<void(absl::StatusOr<device::Descriptor>)>& done) {
  for (DeviceIndex device = 0; device < running_.size(); ++device) {
    RunningDevice& running = *running_[device];
    const std::optional<device::SegmentHandle> found = running.worker.Find(key);
    if (!found || !found->ipc_handle.empty()) continue;
    if (found->descriptor) return done(found->descriptor);
    if (!running.trouble.empty() && !running.health.hung()) {
      return done(UnhealthyError(device, running.trouble));
    }
    const uint64_t number = ++last_export_;
    running.exports.emplace(number, done);
    return running.worker.Export(key, [this, &running, number](const auto& result) {
      loop_.Post([&running, number, result] {
        if (const auto waiting = running.exports.extract(number)) waiting.mapped()(result);
      });
    });
  }
  done(absl::NotFoundError("the segment has no descriptor"));
}

void DeviceSet::OnSample(DeviceIndex device, const absl::StatusOr<core::DeviceSample>& sample,
                         bool asked) {
  RunningDevice& running = *running_[device];
  if (!std::exchange(running.unreadable, !sample.ok()) && !sample.ok()) {
    LogWarning(absl::StrFormat("device %d: cannot read its memory use: %s", device,
                               sample.status().message()));
  }
  if (NeedsProbe(sample.status()) && running.checks_running == 0) StartOrProbe(device);
  FollowComputeMode(device);
  if (!sample.ok()) return broker_.OnSample(device, std::nullopt, asked);
  core::DeviceSample found = *sample;
  found.lacks_daemon_context &= running.description.backing() == membroker::v1::BACKING_AUTO;
  broker_.OnSample(device, found, asked);
}

}  // namespace mb::server
