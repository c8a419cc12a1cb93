#pragma once

#include <string>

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

absl::Status CheckHasDevice(const Domain& domain);

// Why a retired domain takes nothing new.
absl::Status RetiredError(const Domain& domain);

// That the guarantees below `account` fit under its cap, or in the device's budget.
absl::Status CheckGuarantees(const World& world, DeviceIndex device, const Account& account);

// That a peak could be reached under `account`.
absl::Status CheckPeak(DeviceIndex device, const Account& account, Bytes peak);

void Merge(DomainSettings& settings, const DomainChange& change);

// An empty list names every device.
bool Includes(const std::vector<DeviceIndex>& devices, DeviceIndex device);

}  // namespace mb::core
