// Where libFuzzer calls a target.

#include <cstddef>
#include <cstdint>

#include "tests/fuzz/target.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  mb::fuzz::Try({reinterpret_cast<const char*>(data), size});
  return 0;
}
