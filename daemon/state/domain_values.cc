#include "daemon/state/domain_values.h"

#include <algorithm>
#include <set>
#include <type_traits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/text.h"

namespace mb::state {
namespace {

constexpr const char* kDevicesKey = "devices";

// The keys are part of the stored format. `devices` needs the UUIDs, and so stands apart.
template <typename Change, typename Visit>
void ForEachSetting(Change& change, Visit visit) {
  visit("min", change.min);
  visit("max", change.max);
  visit("priority", change.priority);
  visit("kind", change.kind);
  visit("users", change.users);
  visit("groups", change.groups);
  visit("pool", change.pool);
  visit("max_cached_bytes", change.max_cached_bytes);
  visit("max_cached_buffers", change.max_cached_buffers);
  visit("max_size_buckets", change.max_size_buckets);
  visit("reclaim_at", change.reclaim_at);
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

}  // namespace

Values ToValues(const core::DomainChange& change, const std::vector<std::string>& uuids) {
  Values values;
  ForEachSetting(change, [&](const char* key, const auto& setting) {
    if (setting) values[key] = SettingText(*setting);
  });
  if (change.devices) {
    std::set<std::string> named;
    for (const DeviceIndex device : *change.devices) named.insert(uuids.at(device));
    values[kDevicesKey] = absl::StrJoin(named, ",");
  }
  return values;
}

absl::StatusOr<core::DomainChange> FromValues(const Values& values,
                                              const std::vector<std::string>& uuids) {
  core::DomainChange change;
  Values unread = values;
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
  change.devices.emplace();
  for (DeviceIndex device = 0; device < uuids.size(); ++device) {
    if (std::count(named.begin(), named.end(), uuids[device]) > 0)
      change.devices->push_back(device);
  }
  if (named.empty() || !change.devices->empty()) return change;
  return absl::NotFoundError("the daemon has no device " + Quote(devices.mapped()));
}

}  // namespace mb::state
