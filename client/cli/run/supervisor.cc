#include "client/cli/run/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cli/base/output.h"
#include "client/cli/base/programs.h"
#include "client/cli/run/group_signal_detector.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/unique_fd.h"

namespace mb::cli {
namespace {

constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;

sigset_t inherited_blocked;
sigset_t inherited_ignored;
// A pipe, since a signal may reach any of the library's threads. It stays open for good.
std::atomic<int> signal_writer{-1};

struct Pipe {
  UniqueFd reader;
  UniqueFd writer;
};

absl::StatusOr<Pipe> MakePipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError(errno, "cannot make a pipe");
  return Pipe{UniqueFd(ends[0]), UniqueFd(ends[1])};
}

void OnSignal(int signal, siginfo_t* about, void* /*context*/) {
  if (signal == SIGPIPE && about->si_pid == getpid()) return;  // One of our own writes.
  const int error = errno;
  std::ignore = write(signal_writer, &signal, sizeof signal);
  errno = error;
}

void CatchSignal(int signal) {
  struct sigaction action {};
  action.sa_sigaction = OnSignal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(signal, &action, nullptr);
}

bool IsFault(int signal) {
  return signal == SIGSEGV || signal == SIGBUS || signal == SIGFPE || signal == SIGILL ||
         signal == SIGTRAP || signal == SIGSYS;
}

void RestoreSignals() {
  for (int signal = 1; signal < NSIG; ++signal) {
    std::signal(signal, sigismember(&inherited_ignored, signal) == 1 ? SIG_IGN : SIG_DFL);
  }
}

// Runs between fork and exec, where the parent's other threads may hold any lock.
[[noreturn]] void ExecCommand(char* const* argv, char* const* envp, int failure) {
  RestoreSignals();
  sigprocmask(SIG_SETMASK, &inherited_blocked, nullptr);
  execvpe(argv[0], argv, envp);
  const int error = errno;
  std::ignore = write(failure, &error, sizeof error);
  _exit(error == ENOENT ? kNotFound : kCannotRun);
}

// If this process kept them open, the other end of a pipe would not notice when the command closes
// its copy.
void RedirectStdinAndStdoutToNull() {
  const UniqueFd null(open("/dev/null", O_RDWR | O_CLOEXEC));
  if (null.get() < 0) return;
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) dup2(null.get(), stream);
}

// Returns once this process is continued.
void StopSelf(int signal) {
  std::signal(signal, SIG_DFL);
  raise(signal);
  CatchSignal(signal);
}

// Zero after an error. It waits in poll, since ThreadSanitizer runs no handler during a read.
int NextSignal(int signals) {
  pollfd readable{signals, POLLIN};
  int signal = 0;
  if (TEMP_FAILURE_RETRY(poll(&readable, 1, -1)) < 0) return 0;
  return TEMP_FAILURE_RETRY(read(signals, &signal, sizeof signal)) > 0 ? signal : 0;
}

absl::StatusOr<int> ForwardSignalsUntilExit(pid_t child, int signals,
                                            GroupSignalDetector& detector) {
  bool stopped = false;
  // Only a stop that was meant for this process too is mirrored. Whoever stops the command alone
  // would continue it alone.
  int stop_signal = 0;
  bool passed_stop = false;
  // The first round looks for a command that has ended already.
  for (int signal = SIGCHLD; signal != 0; signal = NextSignal(signals)) {
    // A signal to the group, such as the terminal's, has reached the command already.
    bool pass =
        signal != SIGCHLD && !(detector.WasSentToGroup(signal) && getpgid(child) == getpgrp());
    if (signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU) {
      stop_signal = signal;
      passed_stop |= pass;
    } else if (signal == SIGCONT) {
      stop_signal = 0;
      pass |=
          std::exchange(passed_stop, false);  // Our stop may have come after the group's SIGCONT.
    }
    if (pass) kill(child, signal);
    for (int status = 0; waitpid(child, &status, WNOHANG | WUNTRACED | WCONTINUED) == child;) {
      if (WIFEXITED(status) || WIFSIGNALED(status)) return status;
      stopped = WIFSTOPPED(status);
    }
    pollfd unread{signals, POLLIN};  // It may hold a SIGCONT.
    if (stopped && stop_signal != 0 && poll(&unread, 1, 0) == 0)
      StopSelf(std::exchange(stop_signal, 0));
  }
  return ErrnoError(errno, "cannot watch the command");
}

}  // namespace

void SaveInheritedSignals() {
  pthread_sigmask(SIG_SETMASK, nullptr, &inherited_blocked);
  sigemptyset(&inherited_ignored);
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction action {};
    if (sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) {
      sigaddset(&inherited_ignored, signal);
    }
  }
}

absl::StatusOr<int> Supervise(std::vector<std::string> command,
                              std::vector<std::string> environment) {
  const std::vector<char*> argv = ToExecArray(command);
  const std::vector<char*> envp = ToExecArray(environment);
  MB_ASSIGN_OR_RETURN(Pipe signals, MakePipe());
  MB_ASSIGN_OR_RETURN(Pipe failure, MakePipe());
  fcntl(signals.writer.get(), F_SETFL, O_NONBLOCK);
  signal_writer = signals.writer.Release();

  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (int signal = 1; signal < NSIG; ++signal) {
    if (!IsFault(signal)) CatchSignal(signal);
  }
  const pid_t child = fork();
  if (child < 0) return ErrnoError(errno, "cannot start " + Quote(command.front()));
  if (child == 0) ExecCommand(argv.data(), envp.data(), failure.writer.get());
  failure.writer.Reset();
  RedirectStdinAndStdoutToNull();
  // Forked after the command, so that any group signal which the detector gets has reached the
  // command too.
  GroupSignalDetector detector;
  pthread_sigmask(SIG_UNBLOCK, &all, nullptr);

  absl::StatusOr<int> status = ForwardSignalsUntilExit(child, signals.reader.get(), detector);
  RestoreSignals();
  std::signal(SIGPIPE, SIG_IGN);
  if (int error = 0; status.ok() && read(failure.reader.get(), &error, sizeof error) > 0) {
    Warn(absl::StrCat("cannot run ", Quote(command.front()), ": ", std::strerror(error)));
  }
  return status;
}

void ExitLike(int wait_status) {
  if (WIFEXITED(wait_status)) _exit(WEXITSTATUS(wait_status));
  const int signal = WTERMSIG(wait_status);
  prctl(PR_SET_DUMPABLE, 0);  // The command's core file is the one to keep.
  std::signal(signal, SIG_DFL);
  raise(signal);
  _exit(128 + signal);
}

}  // namespace mb::cli
