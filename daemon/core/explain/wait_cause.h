#pragma once

#include <string>

#include "daemon/core/model/core_state.h"

namespace mb::core {

// What is in the way of the client's latest waiting request for `size`, for the record of that
// wait: "4 GiB was held by alice's train". A ring keeps only kMaxWaitCause bytes, so any name comes
// last. Every wait is recorded, so this does far less work than Diagnose().
std::string DescribeWaitCause(const ClientDeviceState& client_device, Bytes size);

}  // namespace mb::core
