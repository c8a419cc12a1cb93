#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/core/api/settings.h"

// Converts a domain's settings to and from text, the form in which they are stored and compared.

namespace mb::state {

// A domain's settings as text, by key.
using SettingValues = std::map<std::string, std::string>;

inline constexpr const char* kMinKey = "min";
inline constexpr const char* kMaxKey = "max";
inline constexpr const char* kDevicesKey = "devices";
inline constexpr const char* kUsersKey = "users";
inline constexpr const char* kGroupsKey = "groups";
inline constexpr const char* kRestrictedKey = "restricted";

// `uuids` are the daemon's devices. Text names them by UUID, since a reboot may move an index.
// Equal settings get equal text, however they were first written.
SettingValues ToValues(const core::DomainChange& change, const std::vector<std::string>& uuids);

// A device may be named by its UUID or its index. One that the daemon lacks is returned among the
// `absent_devices`. Every error is InvalidArgument.
absl::StatusOr<core::DomainChange> FromValues(const SettingValues& values,
                                              const std::vector<std::string>& uuids);

// Whether `one` and `other` both lack `key`, or give it values that mean the same.
bool AgreeOn(const std::string& key, const SettingValues& one, const SettingValues& other,
             const std::vector<std::string>& uuids);

// The part of `values` that keeps a domain in bounds: its cap, its devices and who may join it.
SettingValues RestrictionsIn(const SettingValues& values);
// The restrictions of a live domain. Settings that restrict nothing are left out.
SettingValues RestrictionsOf(const core::DomainSettings& settings,
                             const std::vector<std::string>& uuids);

// The value of `key` as a person would write it. Without that key in `values`, its default.
std::string ShowValue(const std::string& key, const SettingValues& values);

}  // namespace mb::state
