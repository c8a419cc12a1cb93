#pragma once

#include <sys/random.h>
#include <unistd.h>

#include <cstddef>

namespace mb::preload {

// Fills `object` from the kernel's random generator, and returns whether that worked.
template <typename Object>
bool FillWithRandom(Object& object) {
  for (size_t filled = 0; filled < sizeof object;) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        getrandom(reinterpret_cast<char*>(&object) + filled, sizeof object - filled, 0));
    if (count < 0) return false;
    filled += count;
  }
  return true;
}

}  // namespace mb::preload
