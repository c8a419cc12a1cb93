#include "common/base/bytes.h"

#include <array>

#include "absl/strings/str_format.h"

namespace mb {

std::string FormatBytes(Bytes size) {
  static constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(size.count());
  size_t unit = 0;
  while (value >= 1023.95) {  // Anything more would be rounded to "1024".
    value /= 1024;
    ++unit;
  }
  // Three decimals keep sizes that differ by one segment unit apart, up to a TiB.
  std::string digits = absl::StrFormat("%.*f", unit >= 3 ? 3 : 1, value);
  digits.erase(digits.find_last_not_of('0') + 1);
  if (digits.back() == '.') digits.pop_back();
  return absl::StrFormat("%s %s", digits, kUnits.at(unit));
}

}  // namespace mb
