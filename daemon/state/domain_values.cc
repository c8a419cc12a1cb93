#include "daemon/state/domain_values.h"

#include <optional>
#include <set>
#include <type_traits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/text.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::state {
namespace {

// The keys are part of the stored format. `devices` needs the UUIDs, and so stands apart.
template <typename Change, typename Visit>
void ForEachSetting(Change& change, Visit visit) {
  visit(kMinKey, change.min);
  visit(kMaxKey, change.max);
  visit("priority", change.priority);
  visit("kind", change.kind);
  visit(kUsersKey, change.users);
  visit(kGroupsKey, change.groups);
  visit(kRestrictedKey, change.restricted);
  visit("pool", change.pool);
  visit("max_cached_bytes", change.max_cached_bytes);
  visit("max_cached_buffers", change.max_cached_buffers);
  visit("max_size_buckets", change.max_size_buckets);
  visit("reclaim_at", change.reclaim_at);
  visit("allotment", change.allotment);
  visit("as_default", change.as_default);
}

std::string SettingText(const SizeSpec& size) {
  if (size.is_share()) return absl::StrCat(size.millionths(), "ppm");
  return size.unlimited() ? "unlimited" : absl::StrCat(size.Resolve(Bytes()).count());
}

std::string SettingText(const std::vector<std::string>& names) {
  return absl::StrJoin(names, ",", [](std::string* out, const std::string& name) {
    *out += absl::StrReplaceAll(name, {{"%", "%25"}, {",", "%2C"}});
  });
}

std::string SettingText(bool flag) { return flag ? "1" : "0"; }

template <typename Number>
std::string SettingText(Number number) {
  return absl::StrCat(number);
}

bool ReadSetting(absl::string_view text, SizeSpec& size) {
  if (uint32_t share = 0; absl::ConsumeSuffix(&text, "ppm")) {
    if (!absl::SimpleAtoi(text, &share) || share > SizeSpec::kWhole) return false;
    size = SizeSpec::Share(share);
    return true;
  }
  uint64_t count = Bytes::Unlimited().count();
  if (text != "unlimited" && !absl::SimpleAtoi(text, &count)) return false;
  size = SizeSpec(Bytes(count));
  return true;
}

bool ReadSetting(absl::string_view text, std::vector<std::string>& names) {
  names = absl::StrSplit(text, ',', absl::SkipEmpty());
  for (std::string& name : names) absl::StrReplaceAll({{"%25", "%"}, {"%2C", ","}}, &name);
  return true;
}

bool ReadSetting(absl::string_view text, bool& flag) {
  flag = text == "1";
  return flag || text == "0";
}

template <typename Number>
bool ReadSetting(absl::string_view text, Number& number) {
  if constexpr (std::is_enum_v<Number>) {
    uint32_t raw = 0;
    if (!absl::SimpleAtoi(text, &raw)) return false;
    number = static_cast<Number>(raw);
    return true;
  } else {
    return absl::SimpleAtoi(text, &number);
  }
}

std::string ShownSetting(const SizeSpec& size) { return size.ToString(); }

std::string ShownSetting(const std::vector<std::string>& names) {
  return names.empty() ? "none" : absl::StrJoin(names, ",");
}

std::string ShownSetting(bool flag) { return flag ? "true" : "false"; }

std::string ShownSetting(DomainKind kind) { return Name(kind); }

std::string ShownSetting(core::PoolPolicy policy) {
  if (policy == core::PoolPolicy::kDirect) return "direct";
  return policy == core::PoolPolicy::kFirstFit ? "first-fit" : "best-fit";
}

template <typename Number>
std::string ShownSetting(Number number) {
  return SettingText(number);
}

}  // namespace

SettingValues ToValues(const core::DomainChange& change, const std::vector<std::string>& uuids) {
  SettingValues values;
  ForEachSetting(change, [&](const char* key, const auto& setting) {
    if (setting) values[key] = SettingText(*setting);
  });
  if (change.devices) {
    std::set<std::string> named(change.absent_devices.begin(), change.absent_devices.end());
    for (const DeviceIndex device : *change.devices) named.insert(uuids.at(device));
    values[kDevicesKey] = SettingText(std::vector(named.begin(), named.end()));
  }
  return values;
}

absl::StatusOr<core::DomainChange> FromValues(const SettingValues& values,
                                              const std::vector<std::string>& uuids) {
  core::DomainChange change;
  SettingValues unread = values;
  ForEachSetting(change, [&](const char* key, auto& setting) {
    const auto found = unread.find(key);
    if (found != unread.end() && ReadSetting(found->second, setting.emplace())) unread.erase(found);
  });
  const auto devices = unread.extract(kDevicesKey);
  if (!unread.empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s = %s is no setting", Quote(unread.begin()->first), Quote(unread.begin()->second)));
  }
  if (devices.empty()) return change;

  std::vector<std::string> named;
  ReadSetting(devices.mapped(), named);
  std::set<DeviceIndex> present;
  for (const std::string& name : named) {
    if (const std::optional<DeviceIndex> device = core::FindDeviceAmong(uuids, name)) {
      present.insert(*device);
    } else {
      change.absent_devices.push_back(name);
    }
  }
  change.devices.emplace(present.begin(), present.end());
  return change;
}

bool AgreeOn(const std::string& key, const SettingValues& one, const SettingValues& other,
             const std::vector<std::string>& uuids) {
  if (!one.contains(key) || !other.contains(key)) return one.contains(key) == other.contains(key);
  // An index and a UUID may name the same device.
  const auto meaning = [&](const SettingValues& values) {
    const SettingValues alone = {{key, values.at(key)}};
    const absl::StatusOr<core::DomainChange> change = FromValues(alone, uuids);
    return change.ok() ? ToValues(*change, uuids) : alone;
  };
  return one.at(key) == other.at(key) || meaning(one) == meaning(other);
}

SettingValues RestrictionsIn(const SettingValues& values) {
  SettingValues restrictions;
  for (const char* key : {kMaxKey, kDevicesKey, kUsersKey, kGroupsKey, kRestrictedKey}) {
    if (const auto found = values.find(key); found != values.end()) restrictions.insert(*found);
  }
  return restrictions;
}

SettingValues RestrictionsOf(const core::DomainSettings& settings,
                             const std::vector<std::string>& uuids) {
  core::DomainChange change{.absent_devices = settings.absent_devices};
  if (!settings.max.unlimited()) change.max = settings.max;
  if (!settings.devices.empty() || !settings.absent_devices.empty()) {
    change.devices = settings.devices;
  }
  if (!settings.users.empty()) change.users = settings.users;
  if (!settings.groups.empty()) change.groups = settings.groups;
  if (settings.restricted) change.restricted = true;
  return ToValues(change, uuids);
}

std::string ShowValue(const std::string& key, const SettingValues& values) {
  core::DomainSettings settings;
  core::Merge(settings, FromValues(values, {}).value_or(core::DomainChange()));
  // Without any UUIDs, every device counts as absent, and so keeps the name that it was given.
  std::string shown =
      settings.absent_devices.empty() ? "all" : ShownSetting(settings.absent_devices);
  ForEachSetting(settings, [&](const char* name, const auto& setting) {
    if (key == name) shown = ShownSetting(setting);
  });
  return shown;
}

}  // namespace mb::state
