#include "client/stream/process_lifetime.h"

#include <pthread.h>

#include <chrono>
#include <cstdlib>
#include <thread>

namespace mb::stream {
namespace {

// A guarded thread may be stuck behind a kernel that never ends, and must not hang the exit.
constexpr std::chrono::seconds kExitTimeout(1);

std::atomic<bool> exiting = false;
std::atomic<int> guards = 0;
thread_local int own_guards = 0;

void AwaitGuards() {
  exiting = true;
  const auto deadline = std::chrono::steady_clock::now() + kExitTimeout;
  while (guards > own_guards && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

}  // namespace

alignas(64) std::atomic<uint32_t> ForkDetector::process_forks_ = 0;

ForkDetector::ForkDetector() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    ++process_forks_;
    guards = own_guards;
  });
  forks_ = process_forks_;
}

uint64_t ThreadNumber() {
  static std::atomic<uint64_t> last = 0;
  thread_local const uint64_t number = ++last;
  return number;
}

absl::Status InheritedError() {
  return absl::FailedPreconditionError("a forked child cannot use its parent's memory or streams");
}

ExitGuard::ExitGuard() {
  ++own_guards;
  ++guards;
}

ExitGuard::~ExitGuard() {
  --guards;
  --own_guards;
}

void ExitGuard::Arm() { std::atexit(AwaitGuards); }

bool ExitGuard::Exiting() { return exiting; }

}  // namespace mb::stream
