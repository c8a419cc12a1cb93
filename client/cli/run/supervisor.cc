#include "client/cli/run/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <map>
#include <optional>
#include <utility>

#include "client/cli/run/group_signal_detector.h"
#include "client/cli/run/signals.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

// Nothing once the holder has closed the socket.
std::optional<CommandReport> Receive(int holder) {
  CommandReport report;
  const ssize_t size = TEMP_FAILURE_RETRY(recv(holder, &report, sizeof report, 0));
  return size == sizeof report ? std::optional(report) : std::nullopt;
}

int WaitFor(pid_t holder) {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(holder, &status, 0));
  return status;
}

// Threads: one, which has every signal blocked when it makes this object.
class SignalForwarder {
 public:
  SignalForwarder(pid_t command, int holder, int signals)
      : command_(command), holder_(holder), signals_(signals) {}

  // Lets the command run. Returns the report of its end, or nothing if the holder ends first.
  std::optional<CommandReport> RunUntilExit() {
    UnblockSignals();
    send(holder_, "", 1, MSG_NOSIGNAL);
    for (bool stopped = false;;) {
      // It stops only when nothing is unread, since that may be a SIGCONT.
      const bool must_stop = stopped && stop_signal_ != 0;
      std::array<pollfd, 2> sources = {{{holder_, POLLIN}, {signals_, POLLIN}}};
      if (TEMP_FAILURE_RETRY(poll(sources.data(), sources.size(), must_stop ? 0 : -1)) == 0) {
        StopSelf(std::exchange(stop_signal_, 0));
        continue;
      }
      if (sources[0].revents == 0) {
        ForwardOwnSignals();
        continue;
      }
      const std::optional<CommandReport> report = Receive(holder_);
      if (!report) return report;
      if (report->signal.number != 0) {
        ForwardHoldersSignal(report->signal);
      } else if (WIFEXITED(report->wait_status) || WIFSIGNALED(report->wait_status)) {
        return report;
      } else {
        stopped = WIFSTOPPED(report->wait_status);
      }
    }
  }

 private:
  void ForwardOwnSignals() {
    while (const std::optional<CaughtSignal> caught = NextSignal(signals_)) {
      const int signal = caught->number;
      // A signal to the group, such as the terminal's, has reached the command already.
      bool pass = !(detector_.WasSentToGroup(signal) && getpgid(command_) == getpgrp());
      if (signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU) {
        stop_signal_ = signal;
        passed_stop_ |= pass;
      } else if (signal == SIGCONT) {
        stop_signal_ = 0;
        // Our stop may have come after the group's SIGCONT.
        pass |= std::exchange(passed_stop_, false);
      }
      if (pass) kill(command_, signal);
      last_sender_[signal] = caught->sender;
    }
  }

  // A sender that signals both processes, as `pkill -f`, systemd and Slurm do, means one signal.
  void ForwardHoldersSignal(const CaughtSignal& caught) {
    ForwardOwnSignals();
    const auto own = last_sender_.extract(caught.number);
    if (own.empty() || own.mapped() != caught.sender) kill(command_, caught.number);
  }

  const pid_t command_;
  const int holder_;
  const int signals_;
  // Forked after the command's process, so that any group signal which the detector gets has
  // reached the command too.
  GroupSignalDetector detector_;
  // Only a stop that was meant for this process too is mirrored. Whoever stops the command alone
  // would continue it alone.
  int stop_signal_ = 0;
  bool passed_stop_ = false;
  std::map<int, pid_t> last_sender_;  // Of each signal to this process.
};

// Returns the wait status to end with.
absl::StatusOr<int> Supervise(pid_t holder, int socket) {
  RedirectToNull(STDIN_FILENO);
  RedirectToNull(STDOUT_FILENO);
  const std::optional<CommandReport> start = Receive(socket);
  if (!start) return WaitFor(holder);
  MB_ASSIGN_OR_RETURN(const int signals, BlockAndCatchSignals());
  const std::optional<CommandReport> end =
      SignalForwarder(start->pid, socket, signals).RunUntilExit();
  if (!end) return WaitFor(holder);

  RestoreInheritedHandlers();
  if (end->holder_stays) {
    Receive(socket);
  } else {
    // The job is then over when `run` is, and the command's CPU time counts as that of `run`.
    WaitFor(holder);
  }
  return end->wait_status;
}

}  // namespace

absl::StatusOr<UniqueFd> ForkHolderAndSupervise() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return ErrnoError(errno, "cannot make a pair of sockets");
  }
  const UniqueFd supervisors_end(ends[0]);
  UniqueFd holders_end(ends[1]);
  std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, a child's wait status is lost.
  const pid_t supervisor = getpid();
  const pid_t holder = fork();
  if (holder < 0) return ErrnoError(errno, "cannot start a process");
  if (holder == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != supervisor) _exit(1);
    return holders_end;
  }
  holders_end.Reset();
  MB_ASSIGN_OR_RETURN(const int wait_status, Supervise(holder, supervisors_end.get()));
  ExitLike(wait_status);
}

void RedirectToNull(int stream) {
  const UniqueFd null(open("/dev/null", O_RDWR | O_CLOEXEC));
  if (null) dup2(null.get(), stream);
}

}  // namespace mb::cli
