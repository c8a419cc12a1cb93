#include "common/base/size_spec.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/base/text.h"

namespace mb {
namespace {

using Wide = __uint128_t;

// A decimal number, `digits / scale` exactly, and the lower-case unit that follows it.
struct Quantity {
  Wide digits = 0;
  Wide scale = 1;
  std::string unit;

  // Rounded down; nothing if the result would pass `most`.
  std::optional<uint64_t> Times(uint64_t factor, uint64_t most) const {
    Wide product = 0;
    if (__builtin_mul_overflow(digits, Wide{factor}, &product) || product / scale > most) {
      return std::nullopt;
    }
    return static_cast<uint64_t>(product / scale);
  }
};

std::optional<Quantity> ReadQuantity(absl::string_view text) {
  constexpr Wide kMostDigits = Wide{1} << 120;
  Quantity quantity;
  bool after_point = false;
  bool ends_in_digit = false;
  for (; !text.empty(); text.remove_prefix(1)) {
    const char c = text.front();
    if (c == '.' && !after_point) {
      after_point = true;
      ends_in_digit = false;
      continue;
    }
    if (!absl::ascii_isdigit(c)) break;
    if (quantity.digits > kMostDigits || quantity.scale > kMostDigits) return std::nullopt;
    quantity.digits = quantity.digits * 10 + (c - '0');
    if (after_point) quantity.scale *= 10;
    ends_in_digit = true;
  }
  if (!ends_in_digit) return std::nullopt;
  quantity.unit = absl::AsciiStrToLower(absl::StripLeadingAsciiWhitespace(text));
  return quantity;
}

std::optional<uint64_t> BytesPerUnit(const std::string& unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = absl::string_view("kmgtpe").find(unit.front());
  const std::string rest = unit.substr(1);
  const bool binary = rest.empty() || rest == "i" || rest == "ib";
  if (power == absl::string_view::npos || !(binary || rest == "b")) return std::nullopt;
  uint64_t factor = 1;
  for (size_t i = 0; i <= power; ++i) factor *= binary ? 1024 : 1000;
  return factor;
}

// Zero for a word that is no unit of time.
uint64_t NanosPerUnit(const std::string& unit) {
  constexpr uint64_t kSecond = 1'000'000'000;
  constexpr std::array<std::pair<const char*, uint64_t>, 5> kUnits = {{
      {"ms", kSecond / 1000},
      {"s sec secs second seconds", kSecond},
      {"m min mins minute minutes", 60 * kSecond},
      {"h hr hrs hour hours", 3600 * kSecond},
      {"d day days", 86400 * kSecond},
  }};
  for (const auto& [spellings, nanos] : kUnits) {
    for (const absl::string_view spelling : absl::StrSplit(spellings, ' ')) {
      if (unit == spelling) return nanos;
    }
  }
  return 0;
}

// Removes the first number and its unit from `text`, and returns them: "1h" of "1h 30m".
absl::string_view TakeTerm(absl::string_view& text) {
  constexpr const char* kNumber = "0123456789.";
  const size_t end =
      std::min(text.find_first_of(kNumber, text.find_first_not_of(kNumber)), text.size());
  const absl::string_view term = text.substr(0, end);
  text.remove_prefix(end);
  return absl::StripTrailingAsciiWhitespace(term);
}

absl::Status Invalid(const std::string& text, const char* problem) {
  return absl::InvalidArgumentError(absl::StrFormat("%s %s", Quote(text), problem));
}

}  // namespace

Bytes SizeSpec::Resolve(Bytes total) const {
  if (!is_share()) return bytes_;
  if (millionths_ == kWhole) return total;
  const auto share = static_cast<uint64_t>(Wide{total.count()} * millionths_ / kWhole);
  return RoundDown(Bytes(share), kSegmentUnit);
}

std::string SizeSpec::ToString() const {
  if (is_share()) return absl::StrFormat("%g%%", millionths_ / 1e4);
  return unlimited() ? "unlimited" : FormatBytes(bytes_);
}

absl::StatusOr<SizeSpec> ParseSize(const std::string& text) {
  const absl::string_view trimmed = absl::StripAsciiWhitespace(text);
  if (absl::AsciiStrToLower(trimmed) == "unlimited") return SizeSpec::Unlimited();
  const std::optional<Quantity> quantity = ReadQuantity(trimmed);
  if (quantity && quantity->unit == "%") {
    const auto millionths = quantity->Times(SizeSpec::kWhole / 100, SizeSpec::kWhole);
    if (!millionths) return Invalid(text, "is more than the whole device; use at most 100%");
    return SizeSpec::Share(static_cast<uint32_t>(*millionths));
  }
  const std::optional<uint64_t> factor = quantity ? BytesPerUnit(quantity->unit) : std::nullopt;
  if (!factor) {
    return Invalid(text, "is not a size; write it like 512MiB, 1.5G, 4GB, 25% or unlimited");
  }
  if (*factor == 1 && quantity->digits % quantity->scale != 0) {
    return Invalid(text, "is not a whole number of bytes; add a unit, as in 1.5GiB");
  }
  const auto count = quantity->Times(*factor, std::numeric_limits<uint64_t>::max());
  if (!count) return Invalid(text, "is too large; a size must be below 16 EiB");
  return SizeSpec(Bytes(*count));
}

absl::StatusOr<SizeSpec> ParseSizeLimit(const std::string& text) {
  const absl::string_view trimmed = absl::StripAsciiWhitespace(text);
  const std::optional<Quantity> bare = ReadQuantity(trimmed);
  if (!bare || !bare->unit.empty() || bare->digits == 0 ||
      bare->digits / bare->scale >= kSegmentUnit.count()) {
    return ParseSize(text);
  }
  // Up to 1 it may be a fraction of the device, up to 100 a percentage, and above that MiB.
  const double number = static_cast<double>(bare->digits) / static_cast<double>(bare->scale);
  const std::string suggestion =
      number > 100 ? absl::StrFormat("%sM", trimmed)
                   : absl::StrFormat("%sG or %g%%", trimmed, number <= 1 ? number * 100 : number);
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has no unit, and is too small to be a limit in bytes; add one, as in %s",
                      Quote(text), suggestion));
}

absl::StatusOr<Duration> ParseDuration(const std::string& text) {
  absl::string_view rest = absl::StripAsciiWhitespace(text);
  if (absl::AsciiStrToLower(rest) == "unlimited") return Duration::max();
  if (const std::optional<Quantity> bare = ReadQuantity(rest);
      bare && bare->digits == 0 && bare->unit.empty()) {
    return Duration::zero();
  }
  Duration sum{};
  uint64_t previous_unit = std::numeric_limits<uint64_t>::max();
  do {
    const std::optional<Quantity> term = ReadQuantity(TakeTerm(rest));
    const uint64_t unit = term ? NanosPerUnit(term->unit) : 0;
    if (unit == 0 || unit >= std::exchange(previous_unit, unit)) {
      return Invalid(text, "is not a time; write it like 250ms, 30s, 5m, 1h30m, 1d or unlimited");
    }
    const auto nanos = term->Times(unit, (Duration::max() - sum).count());
    if (!nanos) return Invalid(text, "is too long; a time must be below 292 years");
    sum += Duration(*nanos);
  } while (!rest.empty());
  return sum;
}

}  // namespace mb
