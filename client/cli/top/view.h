#pragma once

#include <string>
#include <vector>

#include "client/cli/top/snapshot_poller.h"
#include "client/cli/top/terminal.h"

namespace mb::cli::top {

// Lays out a Snapshot as the screen of `membroker top`. It keeps the user's choices: the device,
// the section that fills the screen, and the scroll position.
class View {
 public:
  explicit View(bool colour) : colour_(colour) {}

  void HandleKey(KeyCode key);
  // Returns exactly `size.rows` lines of `size.columns` columns. `state` must have a snapshot.
  std::vector<std::string> Draw(const SnapshotPoller::State& state, ScreenSize size);
  // The output of --once: the sections of every device, however long, with a newline after each
  // line.
  std::string DrawAll(const Snapshot& snapshot, size_t width) const;

 private:
  std::vector<std::string> DrawHeader(const SnapshotPoller::State& state, size_t width) const;

  bool colour_;
  size_t device_ = 0;  // The chosen device's position in the snapshot.
  size_t devices_ = 1;
  char zoom_ = 0;  // The key of the section that has the whole screen, if any.
  size_t scroll_ = 0;
  size_t page_ = 1;
};

}  // namespace mb::cli::top
