#include "client/preload/agent/interrupts.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

namespace mb::preload {
namespace {

constexpr Duration kRetryTime = std::chrono::seconds(1);
constexpr size_t kRelays = 4;

std::atomic<Instant> interrupted_until{};

std::mutex mutex;
int watches = 0;
// A program may save a relay and call or restore it at any later time, so each relay serves one of
// the program's handlers for good.
std::array<struct sigaction, kRelays> handlers;
size_t known = 0;

template <size_t kIndex>
void Relay(int signal, siginfo_t* info, void* context) {
  interrupted_until = std::chrono::steady_clock::now() + kRetryTime;
  const struct sigaction& handler = handlers[kIndex];
  if ((handler.sa_flags & SA_SIGINFO) != 0) {
    handler.sa_sigaction(signal, info, context);
  } else {
    handler.sa_handler(signal);
  }
}

constexpr std::array kRelayOf{Relay<0>, Relay<1>, Relay<2>, Relay<3>};

size_t RelayIndex(const struct sigaction& action) {
  return std::find(kRelayOf.begin(), kRelayOf.end(), action.sa_sigaction) - kRelayOf.begin();
}

}  // namespace

InterruptWatch::InterruptWatch() {
  const std::lock_guard lock(mutex);
  ++watches;
}

InterruptWatch::~InterruptWatch() {
  const std::lock_guard lock(mutex);
  struct sigaction action {};
  if (--watches > 0 || sigaction(SIGINT, nullptr, &action) != 0) return;
  const size_t index = RelayIndex(action);
  if (index == kRelays) return;
  action.sa_sigaction = handlers[index].sa_sigaction;
  action.sa_flags = (action.sa_flags & ~SA_SIGINFO) | (handlers[index].sa_flags & SA_SIGINFO);
  sigaction(SIGINT, &action, nullptr);
}

void InterruptWatch::Arm() {
  const std::lock_guard lock(mutex);
  struct sigaction action {};
  if (sigaction(SIGINT, nullptr, &action) != 0 || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN || RelayIndex(action) < kRelays) {
    return;
  }
  size_t index = 0;
  while (index < known && handlers[index].sa_handler != action.sa_handler) ++index;
  if (index == kRelays) return;
  if (index == known) handlers[known++] = action;
  action.sa_sigaction = kRelayOf[index];
  action.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &action, nullptr);
}

bool InterruptWatch::Interrupted() {
  return std::chrono::steady_clock::now() < interrupted_until.load();
}

}  // namespace mb::preload
