#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/base/clock.h"

namespace mb::test {

template <typename Action>
Duration Time(Action action) {
  const Instant start = SystemClock().Now();
  action();
  return SystemClock().Now() - start;
}

inline double Micros(Duration span) {
  return std::chrono::duration<double, std::micro>(span).count();
}

// The value that `share` of the samples lie below. There must be one.
template <typename Sample>
Sample Quantile(std::vector<Sample> samples, double share) {
  std::sort(samples.begin(), samples.end());
  return samples[std::lround(share * static_cast<double>(samples.size() - 1))];
}

template <typename Sample>
Sample Median(const std::vector<Sample>& samples) {
  return Quantile(samples, 0.5);
}

// The median, and the quartiles in brackets.
inline std::string Spread(const std::vector<double>& samples, int decimals = 0) {
  return absl::StrFormat("%.*f (%.*f to %.*f)", decimals, Median(samples), decimals,
                         Quantile(samples, 0.25), decimals, Quantile(samples, 0.75));
}

inline const char* Verdict(bool met) { return met ? "met" : "MISSED"; }

}  // namespace mb::test
