// `membroker top`: the loop that redraws the screen on each new snapshot, key or signal.

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <clocale>
#include <csignal>
#include <cstdlib>
#include <initializer_list>
#include <tuple>

#include "client/cli/base/commands.h"
#include "client/cli/base/flags.h"
#include "client/cli/base/output.h"
#include "client/cli/top/view.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"

namespace mb::cli {
namespace top {
namespace {

constexpr Duration kShortestInterval = std::chrono::milliseconds(100);
constexpr Duration kLongestInterval = std::chrono::hours(24);
// No descriptor signals a daemon that stops answering, or a return to the foreground. So the loop
// also wakes this often.
constexpr int kRecheckMs = 500;
constexpr Duration kExitTimeout = std::chrono::milliseconds(200);

sigset_t SetOf(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

// Stops as Ctrl-Z would have, and returns once the process is continued.
void Suspend() {
  const sigset_t stop = SetOf({SIGTSTP});
  std::ignore = raise(SIGTSTP);
  pthread_sigmask(SIG_UNBLOCK, &stop, nullptr);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
}

// Returns when the user quits, or if the first snapshot cannot be taken.
absl::Status ShowUntilQuit(SnapshotPoller& poller, int signals, View& view) {
  Terminal terminal;
  for (;;) {
    const SnapshotPoller::State state = poller.Latest();
    if (state.snapshot != nullptr) {
      MB_RETURN_IF_ERROR(terminal.Show(view.Draw(state, TerminalSize())));
    } else if (!state.error.ok()) {
      return state.error;
    }
    std::array<pollfd, 4> ready = {{{STDOUT_FILENO, 0},
                                    {terminal.input(), POLLIN},
                                    {signals, POLLIN},
                                    {poller.ready_fd(), POLLIN}}};
    poll(ready.data(), ready.size(), kRecheckMs);
    if (ready[0].revents != 0) return absl::OkStatus();  // The terminal has gone.
    for (const KeyCode key : ready[1].revents != 0 ? terminal.ReadKeys() : std::vector<KeyCode>()) {
      if (key == KeyCode{'q'} || key == KeyCode{'Q'}) return absl::OkStatus();
      if (key == KeyCode{'\f'}) terminal.Invalidate();
      view.HandleKey(key);
    }
    for (signalfd_siginfo got{}; read(signals, &got, sizeof got) == sizeof got;) {
      if (got.ssi_signo == SIGWINCH || got.ssi_signo == SIGCONT) {
        terminal.Invalidate();
      } else if (got.ssi_signo == SIGTSTP) {
        terminal.Restore();
        Suspend();
      } else {
        return absl::OkStatus();
      }
    }
  }
}

absl::Status ShowLive(SnapshotReader reader, Duration interval, View view) {
  // Before any thread starts, so that all of them block these.
  const sigset_t watched = SetOf({SIGINT, SIGTERM, SIGHUP, SIGWINCH, SIGTSTP, SIGCONT});
  const sigset_t background = SetOf({SIGTTIN, SIGTTOU});
  pthread_sigmask(SIG_BLOCK, &watched, nullptr);
  pthread_sigmask(SIG_BLOCK, &background, nullptr);
  const UniqueFd signals(signalfd(-1, &watched, SFD_NONBLOCK | SFD_CLOEXEC));
  UniqueFd ready_fd(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!signals || !ready_fd) return ErrnoError(errno, "cannot watch for signals");

  SnapshotPoller poller(std::move(reader), interval, std::move(ready_fd));
  absl::Status status = ShowUntilQuit(poller, signals.get(), view);
  // A call to a stopped daemon lasts seconds, and its thread must not outlive main's statics.
  if (status.ok() && !poller.Stop(kExitTimeout)) std::_Exit(EXIT_SUCCESS);
  return status;
}

}  // namespace
}  // namespace top

absl::Status Top(const std::string& socket, const TopFlags& flags) {
  Duration interval = std::chrono::seconds(1);
  if (flags.interval) {
    MB_ASSIGN_OR_RETURN(interval, TimeFlag("--interval", *flags.interval));
    if (interval < top::kShortestInterval || interval > top::kLongestInterval) {
      return BadValue("--interval", *flags.interval, "is out of range; give 100ms to 24h");
    }
  }
  std::string device;
  if (flags.device) {
    MB_ASSIGN_OR_RETURN(device, DeviceFlag("--device", *flags.device));
  }
  std::ignore = std::setlocale(LC_CTYPE, "");
  const char* no_colour = std::getenv("NO_COLOR");
  const top::View view(top::StdoutIsTerminal() && (no_colour == nullptr || *no_colour == '\0'));
  // Chosen once, so that a restart cannot lead to another daemon's socket.
  top::SnapshotReader reader(ClientSocketPath(socket), device);
  if (top::StdoutIsTerminal() && !flags.once)
    return top::ShowLive(std::move(reader), interval, view);
  MB_ASSIGN_OR_RETURN(const top::Snapshot snapshot, reader.Read());
  return Print(view.DrawAll(snapshot, top::TerminalSize().columns));
}

}  // namespace mb::cli
