#pragma once

#include <string>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/device/device.h"
#include "daemon/server/config/config.h"
#include "daemon/state/config_baseline.h"

// Turns a parsed configuration and the devices into what the core needs, and checks the
// configuration against both. Every error is InvalidArgument, and names the file, the line and the
// value.
namespace mb::server {

absl::StatusOr<core::Settings> MakeSettings(const Config& config,
                                            const std::vector<device::DeviceInfo>& devices);

// Checks the configuration's domains by applying them to a scratch core, without the changes made
// at run time, and returns them.
absl::StatusOr<state::ConfigBaseline> MakeConfigBaseline(
    const Config& config, const std::vector<device::DeviceInfo>& devices);
absl::Status CheckConfig(const Config& config, const std::vector<device::DeviceInfo>& devices);

// Returns a warning for each device that `config` names and that is not among `devices`. That is no
// error: the settings for it are dormant until it is there.
std::vector<std::string> AbsentDeviceWarnings(const Config& config,
                                              const std::vector<device::DeviceInfo>& devices);

// Returns a warning for each listener and domain of `config` that stays closed because it would be
// unsafe.
std::vector<std::string> ClosedByDefaultWarnings(const Config& config);

// Finds what would be wrong on any devices: byte counts are checked against each other, and so are
// percentages, but not one kind against the other.
absl::Status CheckConfigWithoutDevices(const Config& config);

}  // namespace mb::server
