#include "client/preload/agent/threads.h"

#include <pthread.h>

#include <thread>
#include <utility>

namespace mb::preload {

Gate::Pass::Pass(Gate& gate) {
  const std::lock_guard lock(gate.mutex_);
  if (gate.closings_ > 0) return;
  ++gate.inside_;
  gate_ = &gate;
}

Gate::Pass::~Pass() {
  if (gate_ == nullptr) return;
  const std::lock_guard lock(gate_->mutex_);
  if (--gate_->inside_ == 0) gate_->emptied_.notify_all();
}

bool Gate::Close() {
  const std::lock_guard lock(mutex_);
  ++closings_;
  return inside_ == 0;
}

void Gate::Open() {
  const std::lock_guard lock(mutex_);
  if (closings_ > 0) --closings_;
}

void Gate::AwaitEmpty(Instant deadline) {
  std::unique_lock lock(mutex_);
  emptied_.wait_until(lock, deadline, [this] { return inside_ == 0; });
}

void Bell::Ring() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(rung_, true)) changed_.notify_one();
}

void Bell::SleepUntil(Instant deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [this] { return rung_; });
  rung_ = false;
}

ScopedSignalBlock::ScopedSignalBlock() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before_);
}

ScopedSignalBlock::~ScopedSignalBlock() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

void StartRounds(const char* name, Bell& bell, Gate& running, std::function<Instant()> round) {
  const ScopedSignalBlock block;
  std::thread([name, &bell, &running, round = std::move(round)] {
    pthread_setname_np(pthread_self(), name);
    for (Instant next;; bell.SleepUntil(next)) {
      const Gate::Pass pass(running);
      if (!pass) return;
      next = round();
    }
  }).detach();
}

}  // namespace mb::preload
