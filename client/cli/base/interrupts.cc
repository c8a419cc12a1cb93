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

std::atomic<int> noted{-1};
std::atomic<const char*> last_words{nullptr};

void OnInterrupt(int /*signal*/) {
  if (const char* line = last_words; line != nullptr) {
    std::ignore = write(STDERR_FILENO, line, std::strlen(line));
    _exit(1);
  }
  const int error = errno;
  eventfd_write(noted, 1);
  errno = error;
}

absl::Status Install(const char* line) {
  if (noted < 0) noted = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (noted < 0) return ErrnoError(errno, "cannot watch for signals");
  last_words = line;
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

absl::Status ExitOnInterrupt(const char* line) { return Install(line); }

absl::Status NoteInterrupts() { return Install(nullptr); }

int InterruptDescriptor() { return noted; }

bool AwaitInterrupt(Duration span) {
  const Instant deadline = After(SystemClock().Now(), span);
  do {
    const Duration left =
        std::clamp<Duration>(deadline - SystemClock().Now(), {}, std::chrono::hours(1));
    const auto millis = std::chrono::ceil<std::chrono::milliseconds>(left).count();
    pollfd interrupt{noted, POLLIN};
    if (poll(&interrupt, 1, static_cast<int>(millis)) > 0) return true;
  } while (SystemClock().Now() < deadline);
  return false;
}

}  // namespace mb::cli
