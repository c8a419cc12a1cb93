#pragma once

#include <string>

#include "membroker/v1/admin.pb.h"
#include "membroker/v1/shared.pb.h"
#include "proto/convert.h"

// Formats the daemon's responses as the JSON that --json prints. Each result of ToJson ends with a
// newline.
namespace mb::cli {

std::string ToJson(const v1::GetStatusResponse& status);
std::string ToJson(const v1::ListDomainsResponse& list);
std::string ToJson(const v1::ListListenersResponse& list);
std::string ToJson(const v1::ListSharedResponse& list);

// These three print their object on a single line.
std::string ToJson(const v1::Event& event);
std::string ToJson(const v1::ReadEventResponse& read);
std::string ToJson(const v1::RingBounds& bounds);

// Printable(text) as a JSON value, without a newline.
std::string JsonString(const std::string& text);

}  // namespace mb::cli
