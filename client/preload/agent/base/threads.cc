#include "client/preload/agent/base/threads.h"

#include <pthread.h>

#include <thread>
#include <utility>

#include "common/os/threads.h"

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

absl::Status StartWorker(const char* name, WakeEvent& wake, ClosableSection& running,
                         std::function<Instant()> work) {
  return StartThread(name, [&wake, &running, work = std::move(work)] {
    for (Instant next;; wake.WaitUntil(next)) {
      const ClosableSection::Entry entry(running);
      if (!entry) return;
      next = work();
    }
  });
}

}  // namespace mb::preload
