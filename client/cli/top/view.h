#pragma once

#include <string>
#include <vector>

#include "client/cli/top/snapshot_poller.h"
#include "client/cli/top/terminal.h"

namespace mb::cli::top {

// Fits a reading to a screen, and keeps what the user has chosen to look at.
class View {
 public:
  explicit View(bool colour) : colour_(colour) {}

  void HandleKey(KeyCode key);
  // Exactly `size.rows` lines of `size.columns`. `news` must have a reading.
  std::vector<std::string> Draw(const SnapshotPoller::State& state, ScreenSize size);
  // Every row of every device, with a newline after each line.
  std::string DrawAll(const Snapshot& snapshot, size_t width) const;

 private:
  std::vector<std::string> DrawHeader(const SnapshotPoller::State& state, size_t width) const;

  bool colour_;
  size_t device_ = 0;  // Its place in the reading.
  size_t devices_ = 1;
  char zoom_ = 0;  // The key of the section that has the whole screen, if any.
  size_t scroll_ = 0;
  size_t page_ = 1;
};

}  // namespace mb::cli::top
