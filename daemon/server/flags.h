#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/device/device.h"
#include "daemon/server/config/config.h"

namespace mb::server {

// The command-line flags of membrokerd as they were typed, and the functions that turn them into a
// configuration and a set of devices. main.cc parses the command line.
struct Flags {
  std::optional<std::string> config;
  std::optional<std::string> socket;
  std::optional<std::string> state_dir;
  std::optional<std::string> backend;
  std::optional<std::string> backing;
  std::optional<std::string> host_devices;
  std::optional<std::string> metrics;
  std::optional<std::string> exit_when_idle;
  std::optional<std::string> log_level;
  std::optional<std::string> time_scale;
  std::optional<std::string> reload;
  bool check = false;
};

// Reads the --config file, if there is one, and lets the other flags override it.
absl::StatusOr<Config> ConfigFromFlags(const Flags& flags);

// ConfigFromFlags() for a reload. It fails without --config, and if that is not a plain file: a
// pipe would now read as empty, and so as a configuration without domains.
absl::StatusOr<Config> ConfigForReload(const Flags& flags);

// Finds the GPUs, or makes the host backend's devices. InvalidArgument means a bad flag; any other
// error means that no GPU is available.
absl::StatusOr<device::Devices> DevicesFromFlags(const Flags& flags, const Config& config);

}  // namespace mb::server
