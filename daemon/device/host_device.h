#pragma once

#include <vector>

#include "daemon/device/device.h"

namespace mb::device {

// The host backend, for running without a GPU. Returns pretend devices of these sizes, named HOST-0
// and so on, whose segments are sealed memfds.
Devices MakeHostDevices(const std::vector<Bytes>& sizes);

}  // namespace mb::device
