#include "client/preload/agent/base/threads.h"

#include <pthread.h>

#include <thread>
#include <utility>

namespace mb::preload {

ClosableSection::Entry::Entry(ClosableSection& section) {
  const std::lock_guard lock(section.mutex_);
  if (section.closings_ > 0) return;
  ++section.inside_;
  section_ = &section;
}

ClosableSection::Entry::~Entry() {
  if (section_ == nullptr) return;
  const std::lock_guard lock(section_->mutex_);
  if (--section_->inside_ == 0) section_->emptied_.notify_all();
}

bool ClosableSection::Close() {
  const std::lock_guard lock(mutex_);
  ++closings_;
  return inside_ == 0;
}

void ClosableSection::Open() {
  const std::lock_guard lock(mutex_);
  if (closings_ > 0) --closings_;
}

void ClosableSection::AwaitEmpty(Instant deadline) {
  std::unique_lock lock(mutex_);
  emptied_.wait_until(lock, deadline, [this] { return inside_ == 0; });
}

void WakeEvent::Signal() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(signalled_, true)) changed_.notify_one();
}

void WakeEvent::WaitUntil(Instant deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [this] { return signalled_; });
  signalled_ = false;
}

ScopedSignalBlock::ScopedSignalBlock() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before_);
}

ScopedSignalBlock::~ScopedSignalBlock() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

void StartWorker(const char* name, WakeEvent& wake, ClosableSection& running,
                 std::function<Instant()> work) {
  const ScopedSignalBlock block;
  std::thread([name, &wake, &running, work = std::move(work)] {
    pthread_setname_np(pthread_self(), name);
    for (Instant next;; wake.WaitUntil(next)) {
      const ClosableSection::Entry entry(running);
      if (!entry) return;
      next = work();
    }
  }).detach();
}

}  // namespace mb::preload
