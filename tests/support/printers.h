#pragma once

#include <ostream>

#include "common/base/bytes.h"

namespace mb {

// How GoogleTest shows a size in a failed expectation.
inline void PrintTo(Bytes size, std::ostream* out) {
  *out << FormatBytes(size) << " (" << size.count() << ")";
}

}  // namespace mb
