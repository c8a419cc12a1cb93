#pragma once

#include <string>

#include "common/base/clock.h"

namespace mb::cli {

// A one-line progress bar on standard error, drawn only if that is a terminal. The bar appears once
// the work has taken half a second, and the destructor erases it.
// Threads: one at a time.
class ProgressBar {
 public:
  // Whether there is a terminal to draw on.
  static bool Possible();

  explicit ProgressBar(std::string label) : label_(std::move(label)) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // `done` is from 0 to 1. Draws at most ten times a second.
  void Update(double done);

 private:
  const std::string label_;
  const Instant start_ = SystemClock().Now();
  Instant next_ = Possible() ? After(start_, std::chrono::milliseconds(500)) : kNever;
  bool drawn_ = false;
};

}  // namespace mb::cli
