#pragma once

#include <span>
#include <string_view>

#include "common/events/event.h"
#include "membroker/events.h"
#include "membroker/failure.h"

// Converts the library's records of failures and events to the C API's structs.
namespace mb::abi {

// Copies as many whole UTF-8 characters as fit, and a terminating zero.
void CopyText(std::string_view text, std::span<char> out);

membroker_failure_info ToC(const FailureInfo& failure);
membroker_event ToC(const Event& event);

}  // namespace mb::abi
