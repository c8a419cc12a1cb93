#include "daemon/server/config/core_setup.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/device_list.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/uuid.h"
#include "daemon/core/api/no_effects.h"
#include "daemon/core/model/domain_rules.h"
#include "daemon/server/config/domain_loader.h"
#include "daemon/server/config/listener_spec.h"

namespace mb::server {
namespace {

constexpr uint32_t kMaxAssumedDevices = 64;

std::vector<std::string> UuidsOf(const std::vector<device::DeviceInfo>& devices) {
  std::vector<std::string> uuids;
  uuids.reserve(devices.size());
  for (const device::DeviceInfo& device : devices) uuids.push_back(device.uuid);
  return uuids;
}

Bytes NodeMemory() { return Bytes(sysconf(_SC_PAGESIZE)) * sysconf(_SC_PHYS_PAGES); }

// Whether some machine could have a device called `id`. An abbreviated UUID never matches one.
bool CouldNameADevice(const std::string& id) {
  constexpr size_t kUuidLength = 36;
  const std::string lower = absl::AsciiStrToLower(id);
  absl::string_view rest = lower;
  if (absl::ConsumePrefix(&rest, "gpu-") || absl::ConsumePrefix(&rest, "mig-")) {
    return rest.size() == kUuidLength && std::all_of(rest.begin(), rest.end(), [](char c) {
             return absl::ascii_isxdigit(c) || c == '-';
           });
  }
  absl::ConsumePrefix(&rest, "host-");
  uint32_t index = 0;
  return absl::SimpleAtoi(rest, &index) && index < kMaxAssumedDevices;
}

// Nothing if the device is absent.
absl::StatusOr<std::optional<DeviceIndex>> FindDevice(const std::vector<std::string>& uuids,
                                                      const Located<std::string>& id) {
  const std::optional<DeviceIndex> device = core::FindDeviceAmong(uuids, id.value);
  if (device || CouldNameADevice(id.value)) return device;
  return id.Error(
      absl::StrFormat("there is no device %s; give an index or a whole UUID, as `membroker status` "
                      "and `nvidia-smi -L` show them, or \"all\"",
                      Quote(id.value)));
}

// Adds a line to `lines` if `id` names a device that is not among `uuids`.
void NoteIfAbsent(const std::vector<std::string>& uuids, const Located<std::string>& id,
                  std::vector<std::string>& lines) {
  if (MeansAllDevices(id.value) || core::FindDeviceAmong(uuids, id.value)) return;
  lines.push_back(absl::StrFormat(
      "%s: the daemon has no device %s, so the settings for it are dormant; correct the name, or "
      "restart the daemon once the device is there",
      id.where, Quote(id.value)));
}

absl::Status SetBudget(const DeviceConfig& device, DeviceIndex index, core::DeviceSpec& spec) {
  if (!device.budget) return absl::OkStatus();
  spec.budget = device.budget->value.Resolve(spec.total);
  if (spec.budget <= spec.total) return absl::OkStatus();
  return device.budget->Error(
      absl::StrFormat("this is more than device %d has (%s); use at most \"100%%\"", index,
                      FormatBytes(spec.total)));
}

// Applies `domain` to `broker`, and returns its settings. If that fails, it applies one key at a
// time to find the line that is at fault.
absl::StatusOr<core::DomainChange> TryDomain(const DomainConfig& domain,
                                             const std::vector<std::string>& uuids,
                                             core::Broker& broker) {
  std::vector<DeviceIndex> present;
  std::vector<std::string> absent;
  for (const Located<std::string>& id : domain.devices) {
    MB_ASSIGN_OR_RETURN(const std::optional<DeviceIndex> device, FindDevice(uuids, id));
    if (device) {
      present.push_back(*device);
    } else {
      absent.push_back(id.value);
    }
  }
  const auto apply = [&](core::DomainChange change) -> absl::StatusOr<core::DomainChange> {
    if (!domain.devices.empty()) change.devices = present;
    change.absent_devices = absent;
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

state::FileDetails DetailsOf(const Config& config, const std::vector<std::string>& uuids) {
  state::FileDetails file{
      .blank = config.blank,
      .has_limits = config.per_user || !config.devices.empty() || !config.domains.empty()};
  for (const DeviceConfig& device : config.devices) {
    NoteIfAbsent(uuids, device.id, file.dormant_budgets);
  }
  for (const DomainConfig& domain : config.domains) {
    for (const Located<std::string>& id : domain.devices) {
      file.devices[domain.name].push_back(id.value);
    }
  }
  return file;
}

// One device for each index up to the highest that is named, and one for each UUID.
std::vector<device::DeviceInfo> AssumeDevices(const Config& config, Bytes total) {
  uint32_t indexed = 1;
  std::set<std::string> uuids;
  const auto note = [&](const std::string& id) {
    if (uint32_t index = 0; absl::SimpleAtoi(id, &index) && index < kMaxAssumedDevices) {
      indexed = std::max(indexed, index + 1);
    } else if (IsNvidiaUuid(id)) {
      uuids.insert(absl::AsciiStrToUpper(id.substr(0, 4)) + absl::AsciiStrToLower(id.substr(4)));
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
  core::Settings settings{
      .timing = config.timing,
      .per_user = config.per_user,
      .spill = {config.spill.enabled, config.spill.host_budget.Resolve(NodeMemory()),
                config.spill.turn_factor},
      .first_id = SystemClock().WallNanos() / 1000};
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  settings.check_invariants = true;
#endif
  for (const device::DeviceInfo& info : devices) {
    settings.devices.push_back({info.uuid, info.total, info.default_budget, info.context,
                                info.sampled, info.backend == device::Backend::kHost,
                                info.driver_margin});
  }

  // The tables by the device that they name. Absent devices and "all" go by their names.
  const std::vector<std::string> uuids = UuidsOf(devices);
  std::map<std::string, const DeviceConfig*> tables;
  for (const DeviceConfig& device : config.devices) {
    std::string name = absl::AsciiStrToLower(device.id.value);
    if (!MeansAllDevices(name)) {
      MB_ASSIGN_OR_RETURN(const std::optional<DeviceIndex> index, FindDevice(uuids, device.id));
      if (index) name = std::to_string(*index);
    }
    if (const auto [first, is_new] = tables.emplace(name, &device); !is_new) {
      return device.id.Error(absl::StrFormat("duplicate device; merge it with the first (%s)",
                                             first->second->id.where));
    }
  }
  for (DeviceIndex index = 0; index < uuids.size(); ++index) {
    auto table = tables.find(std::to_string(index));
    if (table == tables.end() || !table->second->budget) table = tables.find("all");
    if (table == tables.end()) continue;
    MB_RETURN_IF_ERROR(SetBudget(*table->second, index, settings.devices[index]));
  }
  return settings;
}

absl::StatusOr<state::ConfigBaseline> MakeConfigBaseline(
    const Config& config, const std::vector<device::DeviceInfo>& devices) {
  MB_ASSIGN_OR_RETURN(core::Settings settings, MakeSettings(config, devices));
  core::DesiredConfig desired{
      .timing = settings.timing, .per_user = settings.per_user, .spill = settings.spill};
  for (const core::DeviceSpec& device : settings.devices) desired.budgets.push_back(device.budget);
  const std::vector<std::string> uuids = UuidsOf(devices);

  core::NoEffects effects;
  core::Broker broker(std::move(settings), SystemClock(), effects);
  std::multimap<ptrdiff_t, const DomainConfig*> by_depth;
  for (const DomainConfig& domain : config.domains) {
    by_depth.emplace(std::count(domain.name.begin(), domain.name.end(), '/'), &domain);
  }
  for (const auto& [depth, domain] : by_depth) {
    MB_ASSIGN_OR_RETURN(desired.domains[domain->name].settings, TryDomain(*domain, uuids, broker));
  }
  MB_RETURN_IF_ERROR(CheckListeners(config, broker));
  return state::ConfigBaseline(std::move(desired), uuids, DetailsOf(config, uuids));
}

absl::Status CheckConfig(const Config& config, const std::vector<device::DeviceInfo>& devices) {
  return MakeConfigBaseline(config, devices).status();
}

std::vector<std::string> AbsentDeviceWarnings(const Config& config,
                                              const std::vector<device::DeviceInfo>& devices) {
  const std::vector<std::string> uuids = UuidsOf(devices);
  std::vector<std::string> lines;
  for (const DeviceConfig& device : config.devices) NoteIfAbsent(uuids, device.id, lines);
  for (const DomainConfig& domain : config.domains) {
    for (const Located<std::string>& id : domain.devices) NoteIfAbsent(uuids, id, lines);
  }
  return lines;
}

std::vector<std::string> ClosedByDefaultWarnings(const Config& config) {
  std::vector<std::string> lines;
  for (const auto& [spec, where] : config.listeners) {
    const absl::Status reach =
        spec.folder.empty() ? absl::OkStatus() : CheckOutOfReach(spec.folder);
    if (!reach.ok()) {
      lines.push_back(absl::StrFormat("%s: the listener stays closed: %s", where, reach.message()));
    }
  }
  // Who may join depends on no device, and on no guarantee.
  const std::vector<device::DeviceInfo> devices = AssumeDevices(config, GiB(1 << 20));
  absl::StatusOr<core::Settings> settings = MakeSettings(config, devices);
  if (!settings.ok()) return lines;
  core::NoEffects effects;
  core::Broker broker(*std::move(settings), SystemClock(), effects);
  for (const DomainConfig& domain : config.domains) {
    core::DomainChange change = domain.steps.back().value;
    change.min.reset();
    broker.SetDomain(domain.name, change).IgnoreError();
  }
  for (const core::DomainInfo& domain : broker.ListDomains()) {
    if (const std::string line = ExplainIfClosedByQuota(domain); !line.empty())
      lines.push_back(line);
  }
  return lines;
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
