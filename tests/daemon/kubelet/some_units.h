#pragma once

#include <string>

#include "daemon/kubelet/units.h"

namespace mb::kubelet {

// `count` units of 1 GiB, numbered from `first`.
inline Units MakeUnits(const std::string& gpu, int first, int count) {
  Units units;
  for (int number = first; number < first + count; ++number) {
    units.insert(gpu + "::1024M-" + std::to_string(number));
  }
  return units;
}

}  // namespace mb::kubelet
