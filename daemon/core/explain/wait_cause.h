#pragma once

#include <string>

#include "daemon/core/admission/waiter.h"

namespace mb::core {

// What is in the waiter's way, for the record of its wait: "4 GiB was held by alice's train". A
// ring keeps only kMaxWaitCause bytes, so any name comes last. Every wait is recorded, so this does
// far less work than Diagnose().
std::string DescribeWaitCause(const Waiter& waiter);

}  // namespace mb::core
