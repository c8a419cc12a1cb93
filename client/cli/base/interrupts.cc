#include "client/cli/base/interrupts.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <tuple>

#include "common/base/text.h"

namespace mb::cli {
namespace {

std::atomic<int> interrupt_fd{-1};
std::atomic<const char*> exit_message{nullptr};

void OnInterrupt(int /*signal*/) {
  if (const char* message = exit_message; message != nullptr) {
    std::ignore = write(STDERR_FILENO, message, std::strlen(message));
    _exit(1);
  }
  const int error = errno;
  eventfd_write(interrupt_fd, 1);
  errno = error;
}

absl::Status InstallHandler(const char* message) {
  if (interrupt_fd < 0) interrupt_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (interrupt_fd < 0) return ErrnoError(errno, "cannot watch for signals");
  exit_message = message;
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // As nohup asks.
    action.sa_handler = OnInterrupt;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
    sigaddset(&signals, signal);
  }
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  return absl::OkStatus();
}

}  // namespace

absl::Status ExitOnInterrupt(const char* message) { return InstallHandler(message); }

absl::Status CatchInterrupts() { return InstallHandler(nullptr); }

int InterruptDescriptor() { return interrupt_fd; }

bool AwaitInterrupt(Duration span) {
  const Instant deadline = After(SystemClock().Now(), span);
  do {
    const Duration left =
        std::clamp<Duration>(deadline - SystemClock().Now(), {}, std::chrono::hours(1));
    const auto millis = std::chrono::ceil<std::chrono::milliseconds>(left).count();
    pollfd interrupt{interrupt_fd, POLLIN};
    if (poll(&interrupt, 1, static_cast<int>(millis)) > 0) return true;
  } while (SystemClock().Now() < deadline);
  return false;
}

}  // namespace mb::cli
