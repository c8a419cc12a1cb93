#include "client/cli/run/signals.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <tuple>

#include "common/base/text.h"

namespace mb::cli {
namespace {

sigset_t inherited_blocked;
sigset_t inherited_ignored;
// A pipe, since a signal may reach any of the library's threads.
std::atomic<int> signal_writer{-1};

void OnSignal(int signal, siginfo_t* about, void* /*context*/) {
  if (signal == SIGPIPE && about->si_pid == getpid()) return;  // One of our own writes.
  const int error = errno;
  const CaughtSignal caught{signal, about->si_pid};
  std::ignore = write(signal_writer, &caught, sizeof caught);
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

void MaskAllSignals(int how) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(how, &all, nullptr);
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

void RestoreInheritedHandlers() {
  for (int signal = 1; signal < NSIG; ++signal) {
    std::signal(signal, sigismember(&inherited_ignored, signal) == 1 ? SIG_IGN : SIG_DFL);
  }
}

void RestoreInheritedMask() { pthread_sigmask(SIG_SETMASK, &inherited_blocked, nullptr); }

absl::StatusOr<int> BlockAndCatchSignals() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0)
    return ErrnoError(errno, "cannot make a pipe");
  signal_writer = ends[1];
  MaskAllSignals(SIG_BLOCK);
  for (int signal = 1; signal < NSIG; ++signal) {
    if (!IsFault(signal)) CatchSignal(signal);
  }
  return ends[0];
}

void UnblockSignals() { MaskAllSignals(SIG_UNBLOCK); }

std::optional<CaughtSignal> NextSignal(int signals) {
  for (CaughtSignal caught; read(signals, &caught, sizeof caught) > 0;) {
    if (caught.number != SIGCHLD) return caught;
  }
  return std::nullopt;
}

void StopSelf(int signal, const std::function<bool()>& cancelled) {
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, signal);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
  std::signal(signal, SIG_DFL);
  raise(signal);  // It stays pending. A SIGCONT discards it, and so does ignoring it.
  if (cancelled()) std::signal(signal, SIG_IGN);
  pthread_sigmask(SIG_UNBLOCK, &stop, nullptr);
  CatchSignal(signal);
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
