#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "absl/status/status.h"
#include "common/base/clock.h"

// The agent's background threads, and how the program's threads wake and pause them.
namespace mb::preload {

// A section of code that any number of the agent's threads may be in at once, until one of the
// program's threads closes it. Closing keeps new threads out, and AwaitEmpty waits for those that
// are inside.
// Threads: any.
class ClosableSection {
 public:
  // Enters the section until the end of the scope. It never blocks: if the section is closed, it
  // converts to false and the caller must skip the work.
  class Entry {
   public:
    explicit Entry(ClosableSection& section);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();
    explicit operator bool() const { return section_ != nullptr; }

   private:
    ClosableSection* section_ = nullptr;
  };

  // Each Close needs its own Open. Returns whether no thread is inside.
  bool Close();
  void Open();
  void AwaitEmpty(Instant deadline);

 private:
  std::mutex mutex_;
  std::condition_variable emptied_;
  int closings_ = 0;
  int inside_ = 0;
};

// An auto-reset event that one thread waits on. A Signal while that thread is awake ends its next
// wait at once.
class WakeEvent {
 public:
  void Signal();
  void WaitUntil(Instant deadline);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool signalled_ = false;
};

// Starts a thread that calls `work` at once, whenever `wake` is signalled, and at the time that
// `work` last returned. The thread ends once `running` is closed.
absl::Status StartWorker(const char* name, WakeEvent& wake, ClosableSection& running,
                         std::function<Instant()> work);

}  // namespace mb::preload
