#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/size_spec.h"

// Parsers for the values of command-line options. `flag` is the option's name, such as "--max", and
// `text` is its value. Each error is InvalidArgument, and names the option, the value and what
// would be accepted.
namespace mb::cli {

// The error "FLAG 'TEXT' PROBLEM".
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

// A device's index or UUID. This checks only the form; the daemon says whether the device exists.
absl::StatusOr<std::string> DeviceFlag(const char* flag, const std::string& text);

// A comma-separated list of device indexes or UUIDs. The word `all` gives an empty list.
absl::StatusOr<std::vector<std::string>> DeviceListFlag(const char* flag, const std::string& text);

// Refuses an empty domain name, and escapes unprintable characters so that the name can be sent.
// The daemon checks the other rules for names.
absl::StatusOr<std::string> DomainName(const std::string& text);

}  // namespace mb::cli
