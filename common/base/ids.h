#pragma once

#include <cstdint>
#include <type_traits>

namespace mb {

// The ids that the daemon assigns, as distinct types so that one cannot be passed for another. Zero
// is never a valid id, and no id repeats, even across restarts.
enum class ChargeId : uint64_t {};
enum class ClientId : uint64_t {};
enum class DomainId : uint64_t {};
enum class FailureId : uint64_t {};
enum class ReuseHoldId : uint64_t {};  // A client's hold on the reuse of freed segments.
enum class AskId : uint64_t {};        // A request to a client to give memory back.
enum class SharedUseId : uint64_t {
};  // A claim on a shared buffer's name, or a hold on the buffer.

// Lets the daemon recognise a retried request. The client chooses it, and it is unique within that
// client. Zero means that the request will not be retried.
enum class RequestId : uint64_t {};

// A device's position in the daemon's list, which is unrelated to any process's CUDA ordinal.
using DeviceIndex = uint32_t;

// The integer value of an id or another enum.
template <typename Enum>
constexpr std::underlying_type_t<Enum> Raw(Enum value) {
  return static_cast<std::underlying_type_t<Enum>>(value);
}

}  // namespace mb
