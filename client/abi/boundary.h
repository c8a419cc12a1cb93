#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "absl/status/statusor.h"
#include "client/connection/fork.h"
#include "common/base/clock.h"
#include "common/base/status_macros.h"
#include "membroker/base.h"

// What every function of the C ABI does at its edge: check pointers, copy structs that may have
// grown, and turn a status or an exception into a code and this thread's last error.
namespace mb::abi {

// Returns the code for `status`. Unless it is OK, it becomes the thread's last error.
membroker_status ToCode(const absl::Status& status) noexcept;
// The same for the exception being handled.
membroker_status CurrentExceptionToCode() noexcept;
// The same for a call in a forked child.
membroker_status ForkedCode() noexcept;

// Runs `body`, which returns an absl::Status, and turns its result or exception into a code.
template <typename Body>
membroker_status CatchErrors(Body&& body) noexcept {
  try {
    const absl::Status status = body();
    return status.ok() ? MEMBROKER_OK : ToCode(status);
  } catch (...) {
    return CurrentExceptionToCode();
  }
}

// Runs `body` that way, as one call of the ABI. In a forked child it does not run. Cheap enough for
// the fast path of an allocation.
template <typename Body>
membroker_status Guard(Body&& body) noexcept {
  if (connection::InForkedChild()) [[unlikely]] {
    return ForkedCode();
  }
  return CatchErrors(body);
}

absl::Status NullError(const char* name);
absl::Status UnknownFlags(uint64_t flags);

// Returns from the enclosing function if the parameter `pointer` is null.
#define MB_REQUIRE(pointer) \
  if ((pointer) == nullptr) return ::mb::abi::NullError(#pointer)

// `struct_size` must cover `least` bytes, the struct's size in the first release.
absl::Status CheckStructSize(size_t struct_size, size_t least, const char* name);
// Refuses options from a newer header that set a field beyond the `known` bytes.
absl::Status CheckUnknownOptions(const void* options, size_t struct_size, size_t known);

// The caller's options, with zeros for a null pointer and for fields newer than its header. Once
// `Options` has grown, pass its first size as `least`.
template <typename Options>
absl::StatusOr<Options> ReadOptions(const Options* given, size_t least = sizeof(Options)) {
  Options options{};
  if (given == nullptr) return options;
  MB_RETURN_IF_ERROR(CheckStructSize(given->struct_size, least, "options"));
  MB_RETURN_IF_ERROR(CheckUnknownOptions(given, given->struct_size, sizeof options));
  std::memcpy(&options, given, std::min(given->struct_size, sizeof options));
  return options;
}

// Whether WriteReport would succeed, for calls that must know before they act.
template <typename Report>
absl::Status CheckReport(const Report* out, size_t least = sizeof(Report)) {
  if (out == nullptr) return NullError("the struct to fill");
  return CheckStructSize(out->struct_size, least, "struct to fill");
}

// Copies as much of `report` as the caller's struct holds. Its struct_size, and any fields newer
// than this library, stay as they are.
template <typename Report>
absl::Status WriteReport(Report report, Report* out, size_t least = sizeof(Report)) {
  MB_RETURN_IF_ERROR(CheckReport(out, least));
  report.struct_size = out->struct_size;
  std::memcpy(out, &report, std::min(out->struct_size, sizeof report));
  return absl::OkStatus();
}

constexpr Duration ToDuration(uint64_t nanoseconds) {
  return Duration(std::min<uint64_t>(nanoseconds, Duration::max().count()));
}

}  // namespace mb::abi
