#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "daemon/core/state.h"

// What a domain's name and settings must satisfy. Each error gives the numbers and a remedy.
namespace mb::core {

inline constexpr const char* kDefaultDomain = "default";

absl::Status CheckDevice(const World& world, DeviceIndex device);
absl::Status CheckDomainName(const std::string& name);

// The checks that need no other domain.
absl::Status CheckSettings(const World& world, const std::string& name,
                           const DomainSettings& settings);

// That `domain` may become of this kind.
absl::Status CheckKind(const Domain& domain, DomainKind kind);

// Whether some device of the daemon's is open to `domain` and to all its ancestors.
bool HasDevice(const Domain& domain);
// The nearest of `domain` and its ancestors that is pinned to an absent device, or null.
const Domain* FindPinnedToAbsentDevice(const Domain& domain);
absl::Status CheckHasDevice(const Domain& domain);

// Why a retired domain takes nothing new.
absl::Status RetiredError(const Domain& domain);

// The guarantee of `account` without those of jobs.
Bytes LastingGuarantee(const Account& account);

// An operator's change only has to fit beside the lasting guarantees, because jobs give way to it.
enum class Guarantees { kAll, kLasting };

// That the `counted` guarantees below `account` fit under its cap, or in the device's budget.
absl::Status CheckGuarantees(DeviceIndex device, const Account& account, Guarantees counted);

// That a peak could be reached under `account`.
absl::Status CheckPeak(DeviceIndex device, const Account& account, Bytes peak);

// The cap of a user's domain that has no max of its own. It is the quota, unless the `guarantees`
// that an operator gave the domain, by device, need more.
SizeSpec PersonalCap(const World& world, const PerUser& quota,
                     const std::vector<Bytes>& guarantees);

void Merge(DomainSettings& settings, const DomainChange& change);

// An empty list names every device.
bool Includes(const std::vector<DeviceIndex>& devices, DeviceIndex device);
// Settings that name only absent devices include none.
bool Includes(const DomainSettings& settings, DeviceIndex device);

// The place among `uuids` of the device that `name` means: an index as text, or a UUID in any
// letter case.
std::optional<DeviceIndex> FindDeviceAmong(const std::vector<std::string>& uuids,
                                           const std::string& name);

}  // namespace mb::core
