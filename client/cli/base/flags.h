#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/size_spec.h"

// Readers of command-line values. Each error is InvalidArgument, and names `flag`, the value and
// what would be accepted.
namespace mb::cli {

absl::Status BadValue(const char* flag, const std::string& text, const std::string& problem);

// A limit, such as --max. A small number without a unit is refused.
absl::StatusOr<SizeSpec> SizeFlag(const char* flag, const std::string& text);
// How much to allocate. Any number without a unit is bytes.
absl::StatusOr<SizeSpec> AllocationSizeFlag(const char* flag, const std::string& text);
absl::StatusOr<Duration> TimeFlag(const char* flag, const std::string& text);
absl::StatusOr<uint64_t> CountFlag(const char* flag, const std::string& text, uint64_t min = 0);
absl::StatusOr<int32_t> IntegerFlag(const char* flag, const std::string& text);

// The position of `text` in `choices`, from 1, which is how the wire API numbers its enums.
absl::StatusOr<int> ChoiceFlag(const char* flag, const std::string& text,
                               const std::vector<std::string>& choices);

// An index or a UUID. Whether the device exists is for the daemon to say.
absl::StatusOr<std::string> DeviceFlag(const char* flag, const std::string& text);

// Several of those, with commas between. It is empty for `all`.
absl::StatusOr<std::vector<std::string>> DeviceListFlag(const char* flag, const std::string& text);

// Fit to send to the daemon, which knows the rules for names and says what is wrong with one.
absl::StatusOr<std::string> DomainName(const std::string& text);

}  // namespace mb::cli
