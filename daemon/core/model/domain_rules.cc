#include "daemon/core/model/domain_rules.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/uuid.h"

namespace mb::core {
namespace {

bool IsNamePart(absl::string_view part) {
  return !part.empty() && part.front() != '-' && part != "." && part != ".." &&
         std::all_of(part.begin(), part.end(), [](char c) {
           return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
         });
}

absl::Status CheckAccounts(const char* kind, const std::vector<std::string>& names) {
  constexpr size_t kMaxAccountName = 256;
  for (const std::string& name : names) {
    if (!name.empty() && name.size() <= kMaxAccountName) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s cannot be one of a domain's %s; give a name or a number of 1 to %d bytes", Quote(name),
        kind, kMaxAccountName));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckDevice(const CoreState& state, DeviceIndex device) {
  if (device < state.devices.size()) return absl::OkStatus();
  return absl::NotFoundError(absl::StrFormat(
      "the daemon has no device %d: it has %d, counted from 0", device, state.devices.size()));
}

absl::Status CheckDomainName(const std::string& name) {
  if (name.size() > kMaxDomainName) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the domain name %s is %d bytes long, and the limit is %d; shorten it",
                        Quote(name), name.size(), kMaxDomainName));
  }
  const std::vector<absl::string_view> parts = absl::StrSplit(name, '/');
  if (!std::all_of(parts.begin(), parts.end(), IsNamePart)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is not a domain name; use letters, digits, '.', '_' and '-', with '/' "
                        "between levels, as in vision/train",
                        Quote(name)));
  }
  if (parts.size() > kMaxDomainDepth) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the domain %s is %d levels deep, and the limit is %d; use a flatter tree",
                        Quote(name), parts.size(), kMaxDomainDepth));
  }
  return absl::OkStatus();
}

absl::Status CheckSettings(const CoreState& state, const std::string& name,
                           const DomainSettings& settings) {
  if (settings.kind != DomainKind::kQuery && settings.kind != DomainKind::kCache) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is not a domain kind; use query or cache", Name(settings.kind)));
  }
  if (settings.pool < PoolPolicy::kBestFit || settings.pool > PoolPolicy::kDirect) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d is not a pool policy; use best-fit, first-fit or direct", Raw(settings.pool)));
  }
  MB_RETURN_IF_ERROR(CheckAccounts("users", settings.users));
  MB_RETURN_IF_ERROR(CheckAccounts("groups", settings.groups));
  for (const DeviceIndex device : settings.devices) MB_RETURN_IF_ERROR(CheckDevice(state, device));
  for (DeviceIndex device = 0; device < state.devices.size(); ++device) {
    if (!Includes(settings, device)) continue;
    const DeviceSpec& spec = state.devices[device].spec;
    if (settings.min.Resolve(spec.total) > settings.max.Resolve(spec.total)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the min of %s, %s, is above its max, %s; lower min or raise max",
                          Quote(name), settings.min.ToString(), settings.max.ToString()));
    }
  }
  // No sum of guarantees below this can overflow. The budgets are checked once the sums are known.
  for (const auto& [key, size] :
       {std::pair("min", settings.min), std::pair("allotment", settings.allotment)}) {
    if (size.Resolve(Bytes()) <= Bytes(uint64_t{1} << 47)) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("the %s of %s, %s, is above every device's budget; lower it", key,
                        Quote(name), size.ToString()));
  }
  return absl::OkStatus();
}

absl::Status CheckKind(const Domain& domain, DomainKind kind) {
  if (kind == domain.settings.kind || domain.clients == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("%s has clients, so its kind cannot change to %s; wait for them to end",
                      Quote(domain.name), Name(kind)));
}

bool HasDevice(const Domain& domain) {
  return std::any_of(domain.per_device.begin(), domain.per_device.end(),
                     [](const DomainDeviceState& domain_device) { return domain_device.allowed; });
}

const Domain* FindPinnedToAbsentDevice(const Domain& domain) {
  const Domain* level = &domain;
  while (level != nullptr && level->settings.absent_devices.empty()) level = level->parent;
  return level;
}

absl::Status CheckHasDevice(const Domain& domain) {
  if (HasDevice(domain)) return absl::OkStatus();
  const Domain* pinned = FindPinnedToAbsentDevice(domain);
  if (pinned != nullptr && !HasDevice(*pinned)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s is dormant, because the daemon does not serve its device %s; use another domain, or "
        "have an operator move it with `membroker domain set %s --devices LIST`",
        Quote(pinned->name), Quote(absl::StrJoin(pinned->settings.absent_devices, ",")),
        pinned->name));
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s would have no device that its parent may use; choose other devices", Quote(domain.name)));
}

absl::Status RetiredError(const Domain& domain) {
  return absl::NotFoundError(absl::StrFormat(
      "the domain %s is no longer in the configuration, and only waits for its clients and shared "
      "buffers to end; use another, or have it put back",
      Quote(domain.name)));
}

Bytes LastingGuarantee(const Account& account) {
  if (account.client_device() != nullptr || (account.domain() != nullptr && account.domain()->job))
    return {};
  if (account.child_guarantees().zero()) return account.min();
  Bytes below;
  for (const Account* child : account.children()) below += LastingGuarantee(*child);
  return std::max(account.min(), below);
}

LimitDeficit FindLastingDeficit(Account& account, Bytes size, Bytes device_limit) {
  if (FindLackIfAlone(account, size, device_limit).limit == nullptr) return {};
  Bytes least = size;
  const Account* below = nullptr;
  for (Account* level = &account; level != nullptr; below = level, level = level->parent()) {
    for (const Account* child : level->children()) {
      if (child != below) least += LastingGuarantee(*child);
    }
    const Bytes limit = level->parent() != nullptr ? level->max() : device_limit;
    if (least > limit) return {level, least - limit};
    least = std::max(least, level->min());
  }
  return {};
}

absl::Status CheckGuarantees(DeviceIndex device, const Account& account, Guarantees counted) {
  const Bytes limit = ConfiguredMax(account);
  if (account.guarantee() <= limit) return absl::OkStatus();
  const Bytes wanted =
      counted == Guarantees::kAll ? account.guarantee() : LastingGuarantee(account);
  if (wanted <= limit) return absl::OkStatus();
  const std::string sum = FormatBytes(wanted);
  const std::string over = FormatBytes(wanted - limit);
  if (account.parent() == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the guarantees on device %d would add up to %s, which is %s above its "
                        "budget of %s; lower a min",
                        device, sum, over, FormatBytes(limit)));
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("the guarantees under %s would add up to %s, which is %s above its max of "
                      "%s; lower a min or raise that max",
                      Quote(account.domain()->name), sum, over, FormatBytes(limit)));
}

absl::Status CheckPeak(DeviceIndex device, const Account& account, Bytes peak) {
  const Bytes cap = CapOf(account);
  if (peak <= cap) return absl::OkStatus();
  const Account* level = &account;
  while (level->parent() != nullptr && level->max() != cap) level = level->parent();
  const std::string limit = level->parent() == nullptr
                                ? absl::StrFormat("the budget of device %d", device)
                                : "the max of " + Quote(level->domain()->name);
  return absl::InvalidArgumentError(
      absl::StrFormat("a peak of %s is above %s, %s; declare a smaller peak or raise that limit",
                      SizeSpec(peak).ToString(), limit, FormatBytes(cap)));
}

SizeSpec PersonalCap(const CoreState& state, const PerUser& quota,
                     const std::vector<Bytes>& guarantees) {
  for (DeviceIndex device = 0; device < guarantees.size(); ++device) {
    if (guarantees[device] > quota.max.Resolve(state.devices[device].spec.total)) {
      return SizeSpec(*std::max_element(guarantees.begin(), guarantees.end()));
    }
  }
  return quota.max;
}

void Merge(DomainSettings& settings, const DomainChange& change) {
  const auto take = [](auto& field, const auto& value) {
    if (value) field = *value;
  };
  take(settings.min, change.min);
  take(settings.max, change.max);
  take(settings.priority, change.priority);
  take(settings.kind, change.kind);
  take(settings.devices, change.devices);
  if (change.devices) settings.absent_devices = change.absent_devices;
  take(settings.restricted, change.restricted);
  take(settings.users, change.users);
  take(settings.groups, change.groups);
  take(settings.pool, change.pool);
  take(settings.max_cached_bytes, change.max_cached_bytes);
  take(settings.max_cached_buffers, change.max_cached_buffers);
  take(settings.max_size_buckets, change.max_size_buckets);
  take(settings.reclaim_at, change.reclaim_at);
  take(settings.allotment, change.allotment);
  take(settings.as_default, change.as_default);
}

DomainChange AsChange(const DomainSettings& settings) {
  return {.min = settings.min,
          .max = settings.max,
          .priority = settings.priority,
          .kind = settings.kind,
          .devices = settings.devices,
          .users = settings.users,
          .groups = settings.groups,
          .pool = settings.pool,
          .max_cached_bytes = settings.max_cached_bytes,
          .max_cached_buffers = settings.max_cached_buffers,
          .max_size_buckets = settings.max_size_buckets,
          .reclaim_at = settings.reclaim_at,
          .absent_devices = settings.absent_devices,
          .restricted = settings.restricted,
          .allotment = settings.allotment,
          .as_default = settings.as_default};
}

bool Includes(const std::vector<DeviceIndex>& devices, DeviceIndex device) {
  return devices.empty() || std::find(devices.begin(), devices.end(), device) != devices.end();
}

bool Includes(const DomainSettings& settings, DeviceIndex device) {
  return settings.devices.empty() ? settings.absent_devices.empty()
                                  : Includes(settings.devices, device);
}

std::optional<DeviceIndex> FindDeviceAmong(const std::vector<std::string>& uuids,
                                           const std::string& name) {
  if (DeviceIndex index = 0; absl::SimpleAtoi(name, &index)) {
    return index < uuids.size() ? std::optional(index) : std::nullopt;
  }
  for (DeviceIndex index = 0; index < uuids.size(); ++index) {
    if (SameUuid(uuids[index], name)) return index;
  }
  return std::nullopt;
}

}  // namespace mb::core
