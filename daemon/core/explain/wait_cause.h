#pragma once

#include <string>

#include "daemon/core/admission/waiter.h"

namespace mb::core {

// What is in the waiter's way, for the records of its wait: "4 GiB was held by alice's train". It
// is the cause that diagnosis_format.h gives while the request waits, in the past tense. A ring
// keeps only kMaxWaitCause bytes, so the other party's name comes last. Every wait is recorded, so
// this does far less work than Diagnose().
std::string DescribeWaitCause(const CoreState& state, const Waiter& waiter);

}  // namespace mb::core
