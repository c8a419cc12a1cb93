#pragma once

#include <cstdint>
#include <type_traits>

namespace mb {

// Ids that the daemon mints. Zero is never one, and none repeats, even across restarts.
enum class ChargeId : uint64_t {};
enum class ClientId : uint64_t {};
enum class DomainId : uint64_t {};
enum class FailureId : uint64_t {};
enum class HoldId : uint64_t {};
enum class AskId : uint64_t {};
enum class UseId : uint64_t {};  // A claim on a shared buffer's name, or a hold on the buffer.

// Chosen by a client, unique within it. Zero means that the request will not be retried.
enum class RequestId : uint64_t {};

// A device's position in the daemon's list, which is unrelated to any process's CUDA ordinal.
using DeviceIndex = uint32_t;

template <typename Enum>
constexpr std::underlying_type_t<Enum> Raw(Enum value) {
  return static_cast<std::underlying_type_t<Enum>>(value);
}

}  // namespace mb
