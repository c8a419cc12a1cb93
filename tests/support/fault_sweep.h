#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iostream>
#include <set>
#include <string>
#include <vector>

namespace mb::test {

// What one run of a scenario did with the fault that was planned for its Nth driver call.
struct FaultRound {
  std::string failed;  // The function that the fault hit; empty if it did not fire.
  // If it did not: how many calls it could have hit. Count from after it was planned, since a
  // background thread may call at any time.
  uint64_t calls = 0;
};

// Runs `round` for N from 1, until the scenario has fewer than N calls. The fault must fire in each
// round before that, and must have hit each of the `expected` functions by the end.
inline void SweepFaults(const std::function<FaultRound(uint64_t)>& round,
                        const std::vector<std::string>& expected) {
  std::set<std::string> hit;
  // Calls of background threads shift the numbers between rounds, so a pass may step over one.
  int passes_left = 4;
  const auto was_hit = [&](const std::string& function) { return hit.contains(function); };
  for (uint64_t nth = 1;; ++nth) {
    SCOPED_TRACE("failing driver call " + std::to_string(nth));
    const FaultRound result = round(nth);
    ASSERT_FALSE(testing::Test::HasFailure()) << "the fault hit '" << result.failed << "'";
    if (result.failed.empty()) {
      ASSERT_LT(result.calls, nth) << "the call was made, and its fault did not fire";
      std::cout << "failed each of " << nth - 1 << " calls, to " << hit.size() << " functions\n";
      if (std::all_of(expected.begin(), expected.end(), was_hit) || --passes_left == 0) break;
      nth = 0;
    } else {
      hit.insert(result.failed);
    }
  }
  for (const std::string& function : expected) {
    EXPECT_TRUE(hit.contains(function)) << "the scenario never calls " << function;
  }
}

}  // namespace mb::test
