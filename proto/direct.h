#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace mb {

// A direct call is a request that goes as one packet over the daemon's descriptor socket, which is
// faster than gRPC (see docs/wire-api.md). Returns whether the protobuf message with the full name
// `type` may be sent that way. These are the calls that an allocation or a handover of memory waits
// for, and one for processes that must not connect, and each is safe to repeat.
inline bool IsDirectType(std::string_view type) {
  static constexpr std::array<std::string_view, 8> kTypes = {
      "membroker.v1.AllocateRequest", "membroker.v1.ReserveRequest",
      "membroker.v1.ShrinkRequest",   "membroker.v1.FreeRequest",
      "membroker.v1.GetUsageRequest", "membroker.v1.AnswerPressureRequest",
      "membroker.v1.GetCapRequest",   "membroker.v1.UpdateSpillRequest"};
  return std::find(kTypes.begin(), kTypes.end(), type) != kTypes.end();
}

// This request may be a direct call too, for a caller that must not start gRPC. Its response has no
// limit on its size, so it comes in a file whose descriptor is attached to the DirectResponse.
inline constexpr std::string_view kStatusRequestType = "membroker.v1.GetStatusRequest";

}  // namespace mb
