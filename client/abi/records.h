#pragma once

#include <span>
#include <string_view>

#include "common/events/event.h"
#include "membroker/events.h"
#include "membroker/failure.h"

// Failures and events as the C API's structs.
namespace mb::abi {

// Copies as many whole characters as fit, and a terminator.
void CopyText(std::string_view text, std::span<char> out);

membroker_failure_info ToC(const FailureInfo& failure);
membroker_event ToC(const Event& event);

}  // namespace mb::abi
