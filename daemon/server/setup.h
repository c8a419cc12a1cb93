#pragma once

#include <string>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/device/device.h"
#include "daemon/server/config.h"
#include "daemon/state/baseline.h"

// Brings a configuration together with the devices and the core. Every error is InvalidArgument,
// and names the file, the line and the value.
namespace mb::server {

absl::StatusOr<core::Settings> MakeSettings(const Config& config,
                                            const std::vector<device::DeviceInfo>& devices);

// Tries the configuration by itself, on a core that is connected to nothing.
absl::StatusOr<state::Baseline> MakeBaseline(const Config& config,
                                             const std::vector<device::DeviceInfo>& devices);
absl::Status CheckConfig(const Config& config, const std::vector<device::DeviceInfo>& devices);

// One line for each device that `config` names and that is not among `devices`. That is no error:
// the settings for it are dormant until it is there.
std::vector<std::string> AbsentDevices(const Config& config,
                                       const std::vector<device::DeviceInfo>& devices);

// One line for each listener and domain of `config` that stays closed because it would be unsafe.
std::vector<std::string> ClosedByDefault(const Config& config);

// Finds what would be wrong on any devices: byte counts are checked against each other, and so are
// shares, but not one kind against the other.
absl::Status CheckConfigWithoutDevices(const Config& config);

}  // namespace mb::server
