#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "membroker/v1/admin.pb.h"
#include "proto/convert.h"

// Helpers for the commands that show the daemon's GetStatus response: `status`, `top` and `events
// --trace`.
namespace mb::cli {

// The device's domains, sorted so that each is followed by its descendants. The pointers point into
// `status`.
std::vector<const v1::DomainStatus*> InTreeOrder(const v1::DeviceStatus& status);

// The number of ancestors that `domain` has.
size_t DepthOf(const v1::DomainStatus& domain);

// "/usr/bin/python a.py" gives "python a.py".
std::string WithoutProgramFolder(const std::string& command);

// Removes from `status` every device but the one whose index or UUID is `name`. Returns
// InvalidArgument if there is no such device.
absl::Status KeepOneDevice(const std::string& name, v1::GetStatusResponse& status);

// What tables put before a client's command: "(detached) ", "(suspended) " or nothing.
std::string StateMarks(const membroker::v1::ClientStatus& client);
// Whether any of the device's clients holds memory that cannot be spilled.
bool HasUnmovable(const membroker::v1::DeviceStatus& device);

}  // namespace mb::cli
