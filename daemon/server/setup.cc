#include "daemon/server/setup.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/status_macros.h"
#include "daemon/server/listener_spec.h"

namespace mb::server {
namespace {

constexpr uint32_t kMaxAssumedDevices = 64;

// Setting up domains has no effects, since there is neither a client nor a segment yet.
class NoEffects final : public core::Effects {
 public:
  void Reply(core::CallId /*call*/, core::Answer /*answer*/) override {}
  void Record(RingKind /*ring*/, const Event& /*event*/) override {}
  void Notify(ClientId /*client*/, const core::Notice& /*notice*/) override {}
  void Create(DeviceIndex /*device*/, core::OrderId /*order*/,
              const std::vector<core::NewSegment>& /*segments*/, Backing /*backing*/) override {}
  void Release(DeviceIndex /*device*/, ChargeId /*key*/) override {}
  void Sample(DeviceIndex /*device*/) override {}
};

absl::StatusOr<DeviceIndex> FindDevice(const core::Broker& broker, const Located<std::string>& id) {
  const absl::StatusOr<DeviceIndex> device = broker.FindDevice(id.value);
  return device.ok() ? device : id.Error(device.status().message());
}

// One at a time, to find the line that is at fault. Returns the domain's settings.
absl::StatusOr<core::DomainChange> TryDomain(const DomainConfig& domain, core::Broker& broker) {
  std::vector<DeviceIndex> devices;
  for (const Located<std::string>& id : domain.devices) {
    MB_ASSIGN_OR_RETURN(devices.emplace_back(), FindDevice(broker, id));
  }
  const auto apply = [&](core::DomainChange change) -> absl::StatusOr<core::DomainChange> {
    if (!devices.empty()) change.devices = devices;
    MB_RETURN_IF_ERROR(broker.SetDomain(domain.name, change).status());
    return change;
  };
  absl::StatusOr<core::DomainChange> applied = apply(domain.steps.back().value);
  if (applied.ok()) return applied;
  for (const Located<core::DomainChange>& step : domain.steps) {
    applied = apply(step.value);
    if (!applied.ok()) return step.Error(applied.status().message());
  }
  return applied;
}

// One device for each index up to the highest that is named, and one for each UUID.
std::vector<device::DeviceInfo> AssumeDevices(const Config& config, Bytes total) {
  uint32_t indexed = 1;
  std::set<std::string> uuids;
  const auto note = [&](const std::string& id) {
    if (uint32_t index = 0; absl::SimpleAtoi(id, &index) && index < kMaxAssumedDevices) {
      indexed = std::max(indexed, index + 1);
    } else if (absl::StartsWithIgnoreCase(id, "GPU-")) {
      uuids.insert("GPU-" + absl::AsciiStrToLower(id.substr(4)));
    }
  };
  for (const DeviceConfig& device : config.devices) note(device.id.value);
  for (const DomainConfig& domain : config.domains) {
    for (const Located<std::string>& id : domain.devices) note(id.value);
  }
  std::vector<device::DeviceInfo> devices;
  const auto add = [&](const std::string& uuid) {
    devices.push_back({.uuid = uuid, .total = total, .default_budget = total});
  };
  while (devices.size() < indexed) add(absl::StrFormat("GPU-assumed-%d", devices.size()));
  for (const std::string& uuid : uuids) add(uuid);
  return devices;
}

// Keeps either the shares or the byte counts. A limit of the other kind gets the value that
// restricts nothing.
Config KeepOnly(Config config, bool shares) {
  const auto relax = [shares](std::optional<SizeSpec>& size, SizeSpec harmless) {
    if (size && size->is_share() != shares && !size->unlimited()) size = harmless;
  };
  for (DeviceConfig& device : config.devices) {
    if (device.budget && device.budget->value.is_share() != shares) device.budget.reset();
  }
  for (DomainConfig& domain : config.domains) {
    for (Located<core::DomainChange>& step : domain.steps) {
      relax(step.value.min, SizeSpec());
      relax(step.value.max, SizeSpec::Unlimited());
    }
  }
  if (config.per_user && config.per_user->max.is_share() != shares) config.per_user.reset();
  return config;
}

}  // namespace

absl::StatusOr<core::Settings> MakeSettings(const Config& config,
                                            const std::vector<device::DeviceInfo>& devices) {
  core::Settings settings{.timing = config.timing,
                          .per_user = config.per_user,
                          .first_id = SystemClock().WallNanos() / 1000};
  for (const device::DeviceInfo& info : devices) {
    settings.devices.push_back({info.uuid, info.total, info.default_budget, info.context,
                                info.sampled, info.backend == device::Backend::kHost});
  }

  // The core knows what names a device, but needs the budgets before it is made for good.
  NoEffects effects;
  const core::Broker names(settings, SystemClock(), effects);
  std::map<DeviceIndex, std::string> first_mention;
  for (const DeviceConfig& device : config.devices) {
    MB_ASSIGN_OR_RETURN(const DeviceIndex index, FindDevice(names, device.id));
    if (const auto [first, is_new] = first_mention.emplace(index, device.id.where); !is_new) {
      return device.id.Error(
          absl::StrFormat("duplicate device; merge it with the first (%s)", first->second));
    }
    if (!device.budget) continue;
    core::DeviceSpec& spec = settings.devices[index];
    spec.budget = device.budget->value.Resolve(spec.total);
    if (spec.budget > spec.total) {
      return device.budget->Error(
          absl::StrFormat("this is more than device %d has (%s); use at most \"100%%\"", index,
                          FormatBytes(spec.total)));
    }
  }
  return settings;
}

absl::StatusOr<state::Baseline> MakeBaseline(const Config& config,
                                             const std::vector<device::DeviceInfo>& devices) {
  MB_ASSIGN_OR_RETURN(core::Settings settings, MakeSettings(config, devices));
  core::Plan plan{.timing = settings.timing, .per_user = settings.per_user};
  std::vector<std::string> uuids;
  for (const core::DeviceSpec& device : settings.devices) {
    plan.budgets.push_back(device.budget);
    uuids.push_back(device.uuid);
  }

  NoEffects effects;
  core::Broker broker(std::move(settings), SystemClock(), effects);
  std::multimap<ptrdiff_t, const DomainConfig*> by_depth;
  for (const DomainConfig& domain : config.domains) {
    by_depth.emplace(std::count(domain.name.begin(), domain.name.end(), '/'), &domain);
  }
  for (const auto& [depth, domain] : by_depth) {
    MB_ASSIGN_OR_RETURN(plan.domains[domain->name].settings, TryDomain(*domain, broker));
  }
  MB_RETURN_IF_ERROR(CheckListeners(config, broker));
  return state::Baseline(std::move(plan), std::move(uuids));
}

absl::Status CheckConfig(const Config& config, const std::vector<device::DeviceInfo>& devices) {
  return MakeBaseline(config, devices).status();
}

absl::Status CheckConfigWithoutDevices(const Config& config) {
  MB_RETURN_IF_ERROR(
      CheckConfig(KeepOnly(config, /*shares=*/false), AssumeDevices(config, GiB(1 << 20))));
  // On this size, a share reads as the same number of GiB.
  absl::Status shares =
      CheckConfig(KeepOnly(config, /*shares=*/true), AssumeDevices(config, GiB(100)));
  if (shares.ok()) return shares;
  return absl::InvalidArgumentError(
      absl::StrFormat("%s (the figures are for a device of 100 GiB)", shares.message()));
}

}  // namespace mb::server
