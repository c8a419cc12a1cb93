#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "membroker/client.hpp"

// Finds devices in the daemon's list, and names them as membroker::DaemonDevice does. CUDA is only
// initialised to resolve the ordinals in a CUDA_VISIBLE_DEVICES, and only if the daemon has several
// devices. These functions also throw what the library does.
namespace mb::cli {

using Devices = std::vector<int>;

// `text` is --device: an index from `membroker status`, or a UUID.
absl::StatusOr<uint32_t> FindDevice(const membroker::Client& client, const std::string& text);
// Several of those, with commas between. `all` is every visible device that the domain may use.
absl::StatusOr<Devices> ListedDevices(const membroker::Client& client, const std::string& list);

// Those that the client's domain may use.
Devices UsableDevices(const membroker::Client& client);

// The device that a program started from here would use, if it has no choice.
std::optional<int> OnlyVisibleDevice(const membroker::Client& client);

// The visible device with the most room for the client's domain.
absl::StatusOr<int> DeviceWithMostRoom(const membroker::Client& client);

}  // namespace mb::cli
