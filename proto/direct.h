#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace mb {

// Whether a DirectRequest may carry a request with this full name. These are the calls that an
// allocation or a handover waits for, and each is safe to repeat.
inline bool IsDirectType(std::string_view type) {
  static constexpr std::array<std::string_view, 6> kTypes = {
      "membroker.v1.AllocateRequest", "membroker.v1.ReserveRequest",
      "membroker.v1.ShrinkRequest",   "membroker.v1.FreeRequest",
      "membroker.v1.GetUsageRequest", "membroker.v1.AnswerPressureRequest"};
  return std::find(kTypes.begin(), kTypes.end(), type) != kTypes.end();
}

}  // namespace mb
