#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

// Full-screen output and keyboard input for `membroker top`, with ANSI escape codes.
namespace mb::cli::top {

struct ScreenSize {
  size_t columns = 80;
  size_t rows = 24;
};

// A pressed key. The code of a key that types a character is that character, as in KeyCode{'q'}.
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
// The size of standard output's terminal. It defaults to 80 by 24.
ScreenSize TerminalSize();

// Switches standard output's terminal to the alternate screen and to unbuffered keys. The terminal
// is restored by the destructor, and on any signal but SIGKILL that ends the process.
// Threads: one. There may be only one Terminal, and SIGTTOU and SIGTTIN must be blocked.
class Terminal {
 public:
  Terminal();
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal() { Restore(); }

  // Draws the lines that have changed, first taking over the terminal if need be. It does nothing
  // while the process is a background job.
  absl::Status Show(const std::vector<std::string>& lines);
  // Puts the terminal back as it was, until the next Show().
  void Restore();
  // Makes the next Show() set the modes and redraw every line. Call it if another process may have
  // changed the terminal.
  void Invalidate() { shown_.clear(); }

  // The descriptor to poll for keys, or -1 if keys cannot be read now.
  int input() const;
  std::vector<KeyCode> ReadKeys();

 private:
  std::vector<std::string> shown_;
  bool has_keys_;
};

}  // namespace mb::cli::top
