#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/base/clock.h"

namespace mb {

// A size as a person states it: a byte count, a share of a device, or no limit.
class SizeSpec {
 public:
  static constexpr uint32_t kWhole = 1'000'000;  // Shares are in millionths.

  constexpr SizeSpec() = default;
  constexpr explicit SizeSpec(Bytes bytes) : bytes_(bytes) {}
  static constexpr SizeSpec Unlimited() { return SizeSpec(Bytes::Unlimited()); }
  static constexpr SizeSpec Share(uint32_t millionths) {
    SizeSpec spec;
    spec.millionths_ = millionths < kWhole ? millionths : kWhole;
    return spec;
  }

  constexpr bool is_share() const { return millionths_ != 0; }
  constexpr uint32_t millionths() const { return millionths_; }
  constexpr bool unlimited() const { return bytes_.unlimited(); }

  // The size on a device of `total` bytes. A share is rounded down to whole segment units.
  Bytes Resolve(Bytes total) const;

  // "4 GiB", "25%" or "unlimited".
  std::string ToString() const;

  constexpr bool operator==(const SizeSpec&) const = default;

 private:
  Bytes bytes_;
  uint32_t millionths_ = 0;
};

// Reads `512MiB`, `4Gi`, `4G` and `0.5 gib` as binary, `4GB` as decimal, a bare number as bytes,
// and `25%` and `unlimited`. The error names the value and the accepted forms.
absl::StatusOr<SizeSpec> ParseSize(const std::string& text);

// The same for a limit, such as a cap, a guarantee or a budget. A bare number below one segment,
// other than 0, is refused, because whoever wrote `30` meant `30G` or `30%`.
absl::StatusOr<SizeSpec> ParseSizeLimit(const std::string& text);

// Reads `0`, a number with a unit (`250ms`, `30s`, `1.5m`, `5min`, `2h`, `1d`), several of those
// from the largest unit down (`1h30m`), and `unlimited`, which gives Duration::max().
absl::StatusOr<Duration> ParseDuration(const std::string& text);

}  // namespace mb
