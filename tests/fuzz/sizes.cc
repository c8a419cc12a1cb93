// Sizes and times, as flags and the configuration give them.

#include "absl/strings/ascii.h"
#include "common/base/size_spec.h"
#include "tests/fuzz/target.h"

namespace mb::fuzz {
namespace {

void TrySize(const std::string& text) {
  const absl::StatusOr<SizeSpec> size = ParseSize(text);
  const absl::StatusOr<SizeSpec> shouted = ParseSize(" " + absl::AsciiStrToUpper(text) + "\r\n");
  Require(size.ok() == shouted.ok(), "letter case and spaces around a size do not matter");
  if (!size.ok()) return RequireClear(size.status());
  Require(*size == *shouted, "letter case and spaces do not change a size");
  const Bytes bytes = size->Resolve(GiB(80));
  Require(!size->is_share() || bytes <= GiB(80), "a share is within its device");
  const absl::StatusOr<SizeSpec> bare = ParseSize(std::to_string(bytes.count()));
  Require(bare.ok() && bare->Resolve(Bytes()) == bytes, "a byte count reads as itself");
  Require(!size->ToString().empty(), "a size can be shown");
  const absl::StatusOr<SizeSpec> limit = ParseSizeLimit(text);
  if (!limit.ok()) RequireClear(limit.status());
  Require(limit.ok() ? *limit == *size : bytes < kSegmentUnit, "only a tiny limit is refused");
}

void TryTime(const std::string& text) {
  const absl::StatusOr<Duration> span = ParseDuration(text);
  if (!span.ok()) return RequireClear(span.status());
  Require(*span >= Duration::zero(), "a time is not negative");
  Require(!FormatDuration(*span).empty(), "a time can be shown");
}

}  // namespace

void Try(std::string_view input) {
  const std::string text(input);
  TrySize(text);
  TryTime(text);
}

}  // namespace mb::fuzz
