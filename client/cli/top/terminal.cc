#include "client/cli/top/terminal.h"

#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cli/base/output.h"

namespace mb::cli::top {
namespace {

// The alternate screen, no cursor and no wrapping; and the reverse.
constexpr std::string_view kTakeScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr std::string_view kRestoreScreen = "\x1b[m\x1b[?7h\x1b[?25h\x1b[?1049l";

// Global, because a signal handler needs them.
termios original_modes;
std::atomic<bool> screen_taken{false};

// A terminal that does not control this process has no background.
bool InForeground() {
  const pid_t group = tcgetpgrp(STDOUT_FILENO);
  return group <= 0 || group == getpgrp();
}

// Safe in a signal handler.
void RestoreScreen() {
  if (!screen_taken.exchange(false)) return;
  std::ignore = write(STDOUT_FILENO, kRestoreScreen.data(), kRestoreScreen.size());
  if (InForeground()) tcsetattr(STDOUT_FILENO, TCSANOW, &original_modes);
}

void RestoreScreenAndDie(int signal) {
  RestoreScreen();
  std::ignore = raise(signal);  // The default action is back in place.
}

// Takes one key off the front of `input`; nothing for a sequence that means nothing here.
std::optional<KeyCode> TakeKey(std::string_view& input) {
  const bool sequence = input.starts_with("\x1b[") || input.starts_with("\x1bO");
  size_t length = sequence ? 2 : 0;
  while (sequence && length + 1 < input.size() && input[length] < '@') ++length;
  const std::string_view bytes = input.substr(0, length + 1);
  input.remove_prefix(bytes.size());
  if (!sequence) return static_cast<KeyCode>(static_cast<unsigned char>(bytes.front()));
  for (const auto& [end, key] : {std::pair{"A", KeyCode::kUp},
                                 {"B", KeyCode::kDown},
                                 {"C", KeyCode::kRight},
                                 {"D", KeyCode::kLeft},
                                 {"5~", KeyCode::kPageUp},
                                 {"6~", KeyCode::kPageDown}}) {
    if (bytes.substr(2) == end) return key;
  }
  return std::nullopt;
}

}  // namespace

bool StdoutIsTerminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDOUT_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

ScreenSize TerminalSize() {
  winsize reported{};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &reported);
  ScreenSize size;
  if (reported.ws_col != 0) size.columns = reported.ws_col;
  if (reported.ws_row != 0) size.rows = reported.ws_row;
  return size;
}

Terminal::Terminal() : has_keys_(isatty(STDIN_FILENO) == 1) {
  for (const int signal : {SIGABRT, SIGALRM, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS,
                           SIGTRAP, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU, SIGXFSZ}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    action.sa_handler = RestoreScreenAndDie;
    action.sa_flags = SA_RESETHAND;
    sigaction(signal, &action, nullptr);
  }
}

absl::Status Terminal::Show(const std::vector<std::string>& lines) {
  if (!InForeground()) {
    Invalidate();
    return absl::OkStatus();
  }
  std::string text;
  if (shown_.size() != lines.size()) {
    if (!screen_taken) {
      tcgetattr(STDOUT_FILENO, &original_modes);
      screen_taken = true;
      text = kTakeScreen;
    }
    termios modes = original_modes;
    modes.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    tcsetattr(STDOUT_FILENO, TCSANOW, &modes);
    text += "\x1b[2J";
    shown_.assign(lines.size(), "");
  }
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i] != shown_[i]) absl::StrAppend(&text, "\x1b[", i + 1, ";1H", lines[i]);
  }
  shown_ = lines;
  return Print(text);
}

void Terminal::Restore() {
  RestoreScreen();
  Invalidate();
}

int Terminal::input() const { return has_keys_ && !shown_.empty() ? STDIN_FILENO : -1; }

std::vector<KeyCode> Terminal::ReadKeys() {
  std::array<char, 1024> bytes{};
  const ssize_t count = read(STDIN_FILENO, bytes.data(), bytes.size());
  std::vector<KeyCode> keys;
  if (count <= 0) {
    if (count == 0 || (errno != EINTR && errno != EAGAIN && InForeground())) has_keys_ = false;
    return keys;
  }
  for (std::string_view input(bytes.data(), count); !input.empty();) {
    if (const std::optional<KeyCode> key = TakeKey(input)) keys.push_back(*key);
  }
  return keys;
}

}  // namespace mb::cli::top
