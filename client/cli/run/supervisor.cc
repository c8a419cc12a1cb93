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
  SignalForwarder(const CommandReport& start, pid_t holder_pid, int holder, int signals)
      : command_(start.pid),
        group_(start.own_group ? start.pid : getpgrp()),
        holder_pid_(holder_pid),
        holder_(holder),
        signals_(signals) {
    if (!start.own_group) return;
    terminal_ = OpenControllingTerminal();
    group_member_.emplace().MoveTo(group_);
  }

  // Lets the command run. Returns the report of its end, or nothing if the holder ends first.
  std::optional<CommandReport> RunUntilExit() {
    PassTerminal();
    UnblockSignals();
    send(holder_, "", 1, MSG_NOSIGNAL);
    for (;;) {
      if (stop_signal_ != 0 && !HasInput(0)) MirrorStop();
      if (!HasInput(-1)) continue;
      if (sources_[0].revents == 0) {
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
        stop_signal_ = WIFSTOPPED(report->wait_status) ? WSTOPSIG(report->wait_status) : 0;
      }
    }
  }

 private:
  bool HasInput(int timeout_millis) {
    return TEMP_FAILURE_RETRY(poll(sources_.data(), sources_.size(), timeout_millis)) > 0;
  }

  // If the command has a group of its own and ours is in the foreground, puts it there instead.
  bool PassTerminal() const {
    return terminal_ && tcgetpgrp(terminal_.get()) == getpgrp() &&
           tcsetpgrp(terminal_.get(), group_) == 0;
  }

  void MirrorStop() {
    // A shell's `fg` of a running job sends no signal, so this may be the first sign of it.
    if ((stop_signal_ == SIGTTIN || stop_signal_ == SIGTTOU) && PassTerminal()) {
      stop_signal_ = 0;
      kill(-group_, SIGCONT);
      return;
    }
    // The holder follows each further report with a SIGCONT, so none is missed.
    StopSelf(stop_signal_ == SIGSTOP ? SIGTSTP : stop_signal_, [this] { return HasInput(0); });
    if (HasInput(0)) return;
    // No SIGCONT has come, so there was no stop: our group is orphaned. The command's must be too.
    if (std::exchange(stop_signal_, 0) != SIGSTOP && group_member_) {
      group_member_->MoveTo(getpgrp());
      kill(-group_, SIGCONT);
    }
  }

  void ForwardOwnSignals() {
    while (const std::optional<CaughtSignal> caught = NextSignal(signals_)) {
      const int signal = caught->number;
      if (signal == SIGCONT && caught->sender == holder_pid_) continue;
      const bool to_group = detector_.WasSentToGroup(signal);
      // A signal to the group, such as the terminal's, reaches the command as a member of it.
      bool pass = !(to_group && getpgid(command_) == group_);
      if (signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU) {
        passed_stop_ |= pass;
      } else if (signal == SIGCONT) {
        stop_signal_ = 0;
        PassTerminal();
        // Our stop may have come after the group's SIGCONT.
        pass |= std::exchange(passed_stop_, false);
      }
      if (to_group && group_ != getpgrp()) kill(-group_, signal);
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
  const pid_t group_;  // In which the command starts.
  const pid_t holder_pid_;
  const int holder_;
  const int signals_;
  std::array<pollfd, 2> sources_ = {{{holder_, POLLIN}, {signals_, POLLIN}}};
  // Forked after the command's process, so that any group signal which the detector gets has
  // reached the command too.
  GroupSignalDetector detector_;
  // These two are set if the command has a group of its own. Job control ignores an orphaned group:
  // one in which no member has a parent elsewhere in the session. The holder is in another session,
  // so the group needs a child of this process as a member.
  std::optional<GroupSignalDetector> group_member_;
  UniqueFd terminal_;
  int stop_signal_ = 0;  // Set while the command is stopped.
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
      SignalForwarder(*start, holder, socket, signals).RunUntilExit();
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

UniqueFd OpenControllingTerminal() {
  return UniqueFd(open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

void RedirectToNull(int stream) {
  const UniqueFd null(open("/dev/null", O_RDWR | O_CLOEXEC));
  if (null) dup2(null.get(), stream);
}

}  // namespace mb::cli
