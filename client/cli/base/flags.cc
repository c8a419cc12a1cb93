#include "client/cli/base/flags.h"

#include <algorithm>
#include <limits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/device_list.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

template <typename T>
absl::StatusOr<T> NameTheFlag(const char* flag, absl::StatusOr<T> value) {
  if (value.ok()) return value;
  return absl::InvalidArgumentError(absl::StrCat(flag, " ", value.status().message()));
}

template <typename Integer>
absl::StatusOr<Integer> WholeNumber(const char* flag, const std::string& text, Integer min) {
  Integer value = 0;
  if (absl::SimpleAtoi(text, &value) && value >= min) return value;
  return BadValue(flag, text,
                  absl::StrCat("is not valid; give a whole number from ", min, " to ",
                               std::numeric_limits<Integer>::max()));
}

}  // namespace

absl::Status BadValue(const char* flag, const std::string& text, const std::string& problem) {
  return absl::InvalidArgumentError(absl::StrCat(flag, " ", Quote(text), " ", problem));
}

absl::StatusOr<SizeSpec> SizeFlag(const char* flag, const std::string& text) {
  return NameTheFlag(flag, ParseSizeLimit(text));
}

absl::StatusOr<SizeSpec> AllocationSizeFlag(const char* flag, const std::string& text) {
  return NameTheFlag(flag, ParseSize(text));
}

absl::StatusOr<std::vector<std::string>> DeviceListFlag(const char* flag, const std::string& text) {
  return NameTheFlag(flag, ParseDeviceList(text));
}

absl::StatusOr<Duration> TimeFlag(const char* flag, const std::string& text) {
  return NameTheFlag(flag, ParseDuration(text));
}

absl::StatusOr<uint64_t> CountFlag(const char* flag, const std::string& text, uint64_t min) {
  return WholeNumber(flag, text, min);
}

absl::StatusOr<int32_t> IntegerFlag(const char* flag, const std::string& text) {
  return WholeNumber(flag, text, std::numeric_limits<int32_t>::min());
}

absl::StatusOr<int> ChoiceFlag(const char* flag, const std::string& text,
                               const std::vector<std::string>& choices) {
  const auto found = std::find(choices.begin(), choices.end(), text);
  if (found != choices.end()) return static_cast<int>(found - choices.begin()) + 1;
  return BadValue(flag, text, "is not known; use " + absl::StrJoin(choices, " or "));
}

absl::StatusOr<std::string> DeviceFlag(const char* flag, const std::string& text) {
  if (!text.empty() && text.front() != '-') return Printable(text);
  return BadValue(flag, text, "is not a device; give an index or a UUID from `membroker status`");
}

absl::StatusOr<std::string> DomainName(const std::string& text) {
  if (!text.empty()) return Printable(text);
  return absl::InvalidArgumentError("'' is not a domain; see `membroker domain list`");
}

}  // namespace mb::cli
