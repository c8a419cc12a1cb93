#include "client/memory/poller.h"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "client/connection/strand.h"
#include "client/stream/process_lifetime.h"

namespace mb::memory {

struct Poller::State {
  std::mutex mutex;
  std::condition_variable stopping;
  bool stopped = false;
  bool found = false;
};

Poller::Poller(Duration pause, std::function<bool()> poll) : state_(std::make_shared<State>()) {
  connection::Strand().Post([state = state_, pause, poll = std::move(poll)] {
    std::unique_lock lock(state->mutex);
    while (!state->found && !state->stopping.wait_for(lock, pause, [&] {
      return state->stopped;
    }) && !stream::ExitGuard::Exiting()) {
      state->found = poll();
    }
  });
}

bool Poller::Stop() {
  const std::lock_guard lock(state_->mutex);
  state_->stopped = true;
  state_->stopping.notify_one();
  return state_->found;
}

}  // namespace mb::memory
