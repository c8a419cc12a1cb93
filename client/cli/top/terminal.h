#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace mb::cli::top {

struct ScreenSize {
  size_t columns = 80;
  size_t rows = 24;
};

// A key that has a character has its value.
enum class KeyCode {
  kTab = '\t',
  kEscape = 0x1b,
  kUp = 0x100,
  kDown,
  kRight,
  kLeft,
  kPageUp,
  kPageDown
};

// Whether standard output is a terminal that can be drawn on.
bool StdoutIsTerminal();
// That terminal's size, with 80 by 24 for what it does not tell.
ScreenSize TerminalSize();

// Takes over the terminal of standard output, and gives it back as it was: when destroyed, and on
// any signal that ends the process, but for SIGKILL.
// Threads: one. There may be only one Terminal, and SIGTTOU and SIGTTIN must be blocked.
class Terminal {
 public:
  Terminal();
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal() { Restore(); }

  // Writes the lines that have changed, taking the terminal first if need be. A job in the
  // background leaves it alone.
  absl::Status Show(const std::vector<std::string>& lines);
  // Until the next Show().
  void Restore();
  // Someone else may have changed the screen or the modes, so the next Show() sets all anew.
  void Invalidate() { shown_.clear(); }

  // What to poll for keys, or -1.
  int input() const;
  std::vector<KeyCode> ReadKeys();

 private:
  std::vector<std::string> shown_;
  bool has_keys_;
};

}  // namespace mb::cli::top
