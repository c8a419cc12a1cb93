#include "client/preload/agent/interrupts.h"

#include <atomic>
#include <csignal>
#include <mutex>

namespace mb::preload {
namespace {

constexpr Duration kRetryTime = std::chrono::seconds(1);

std::atomic<Instant> interrupted_until{};

std::mutex mutex;
int watches = 0;
bool installed = false;
struct sigaction programs_own;

void OnInterrupt(int signal, siginfo_t* info, void* context) {
  interrupted_until = std::chrono::steady_clock::now() + kRetryTime;
  if ((programs_own.sa_flags & SA_SIGINFO) != 0) {
    programs_own.sa_sigaction(signal, info, context);
  } else {
    programs_own.sa_handler(signal);
  }
}

}  // namespace

InterruptWatch::InterruptWatch() {
  const std::lock_guard lock(mutex);
  if (watches++ > 0 || installed || sigaction(SIGINT, nullptr, &programs_own) != 0) return;
  if (programs_own.sa_handler == SIG_DFL || programs_own.sa_handler == SIG_IGN) return;
  struct sigaction ours = programs_own;
  ours.sa_sigaction = OnInterrupt;
  ours.sa_flags |= SA_SIGINFO;
  installed = sigaction(SIGINT, &ours, nullptr) == 0;
}

// A handler that the program has put over ours may call ours, which must then stay as it is.
InterruptWatch::~InterruptWatch() {
  const std::lock_guard lock(mutex);
  struct sigaction present {};
  if (--watches > 0 || !installed || sigaction(SIGINT, nullptr, &present) != 0) return;
  if (present.sa_sigaction == OnInterrupt)
    installed = sigaction(SIGINT, &programs_own, nullptr) != 0;
}

bool InterruptWatch::Interrupted() {
  return std::chrono::steady_clock::now() < interrupted_until.load();
}

}  // namespace mb::preload
