#include "client/preload/agent/agent.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "client/preload/agent/log.h"
#include "client/preload/agent/now.h"
#include "common/base/status_macros.h"

namespace mb::preload {
namespace {

// A request that does not wait is refused after a second of reclaim anyway.
constexpr Duration kAnswerWithin = std::chrono::milliseconds(900);
constexpr Duration kAnswerPoll = std::chrono::microseconds(500);
constexpr Duration kExitPatience = std::chrono::seconds(1);

}  // namespace

Agent::Agent(const Cuda& cuda, Bell& bell, Broker& broker)
    : cuda_(cuda),
      broker_(broker),
      pools_(cuda, broker, bell),
      python_(cuda, broker,
              [this] {
                // A thread that waits may hold an allocator's lock, which a watcher needs.
                broker_.EndWaits();
                for (Watcher& watcher : watchers_) watcher.EmptyForGood();
              }),
      watchers_{Watcher(cuda, broker, python_, calm_, running_),
                Watcher(cuda, broker, pools_, calm_, running_)} {}

// Nothing here is ever destroyed, since the program may call the driver until its last moment.
absl::StatusOr<Agent*> Agent::Start(const Cuda& driver) {
  const Instant began = Now();
  static const Cuda cuda = driver;
  static Bell* const bell = new Bell;
  MB_ASSIGN_OR_RETURN(Broker * broker, Broker::Attach(cuda, *bell));
  const ScopedSignalBlock block;
  static auto* const agent = new Agent(cuda, *bell, *broker);
  MB_RETURN_IF_ERROR(broker->Listen([](CUdevice device) { agent->OnAsk(device); }));
  agent->StopAtExit();
  StartRounds("membroker-slack", *bell, agent->running_, [] {
    // So that reading a pool's size does not break another thread's graph capture.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (agent->pools_.Exists()) cuda.ThreadExchangeCaptureMode(&mode);
    const Instant next = agent->pools_.Tend();
    return std::min(next, agent->broker_.Tend());
  });
  Debug("attached in %d us", (Now() - began).count() / 1000);
  return agent;
}

// Exit handlers run last to first, and the CUDA runtime has registered its own by now.
void Agent::OnFirstAllocation() {
  python_.Connect();
  StopAtExit();
}

// The charges stay as they are: only the process's death proves that its memory is free.
void Agent::StopAtExit() {
  static Agent* const self = this;
  static const pid_t process = getpid();
  std::atexit([] {
    if (getpid() != process) return;
    self->broker_.Freeze();
    if (!self->running_.Close()) self->running_.AwaitEmpty(Now() + kExitPatience);
  });
}

// While the answer is outstanding, the daemon empties nobody else's cache for the same bytes.
void Agent::OnAsk(CUdevice device) {
  const Account& account = broker_.account(device);
  // A process that waits has nothing to give soon, and its watcher may be stuck behind the wait.
  const auto may_pay = [&] {
    const Account::State state = account.state();
    return !state.owed.zero() && state.waiting_since == kNever;
  };
  for (Watcher& watcher : watchers_) watcher.Ask(device);
  const auto answered = [device](const Watcher& watcher) { return watcher.Answered(device); };
  const Instant deadline = Now() + kAnswerWithin;
  while (may_pay() && Now() < deadline &&
         !std::all_of(watchers_.begin(), watchers_.end(), answered)) {
    std::this_thread::sleep_for(kAnswerPoll);
  }
  Debug("answered, owing %d MiB", account.state().owed.count() >> 20);
}

void Agent::HoldOffWatchers(Duration patience) {
  if (calm_.Close() || Watcher::IsThisThread()) return;
  python_.WithoutGil([&] { calm_.AwaitEmpty(After(Now(), patience)); });
}

extern "C" [[gnu::visibility("default")]] Interceptor* membroker_agent_start(FindSymbol find) {
  // Symbols are looked up outside the guard, since that takes the loader's lock. A library's
  // constructor that calls cuInit holds that lock while it waits for the guard.
  const Cuda cuda(find);
  static Agent* const agent = [&cuda]() -> Agent* {
    const absl::StatusOr<Agent*> started = Agent::Start(cuda);
    if (started.ok()) return *started;
    Say("CUDA is disabled in this process, because it cannot attach to the broker: " +
        std::string(started.status().message()));
    return nullptr;
  }();
  if (agent != nullptr) agent->FindPython();
  return agent;
}

}  // namespace mb::preload
