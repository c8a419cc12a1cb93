#pragma once

#include <string>

#include "absl/status/status.h"
#include "common/base/clock.h"
#include "common/os/socket_path.h"
#include "daemon/kubelet/units.h"

// The main loop of the Kubernetes device plugin. It offers the daemon's GPU memory to the kubelet
// as a resource, and gives each container that gets some a domain of its own.

namespace mb::kubelet {

// The plugin's flags. Paths are absolute, and the same for the plugin, the daemon and the container
// runtime.
struct PluginSettings {
  std::string socket = kSystemSocket;
  std::string kubelet_folder = "/var/lib/kubelet";
  std::string libraries = "/usr/lib/membroker/container";
  std::string state_folder = "/var/lib/membroker-device-plugin";
  std::string resource = "membroker.io/gpu-memory";
  bool resource_per_gpu = false;
  std::string cdi_kind;
  UnitSettings unit_settings;
  Duration period = std::chrono::seconds(1);
  Duration grace = std::chrono::seconds(30);
};

// The path of the health file that the probes of health.h read.
std::string HealthFile(const PluginSettings& settings);

// Serves until SIGTERM or SIGINT, and leaves the containers' domains as they are. Call it before
// starting threads.
absl::Status RunPlugin(const PluginSettings& settings);

}  // namespace mb::kubelet
