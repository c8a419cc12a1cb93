#pragma once

#include <condition_variable>
#include <csignal>
#include <functional>
#include <mutex>

#include "common/base/clock.h"

namespace mb::preload {

// Lets the agent's threads do something only while the program allows it.
class Gate {
 public:
  // Admits its thread until the end of the scope, unless the gate is closed. Never blocks.
  class Pass {
   public:
    explicit Pass(Gate& gate);
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();
    explicit operator bool() const { return gate_ != nullptr; }

   private:
    Gate* gate_ = nullptr;
  };

  // Closings nest. Returns whether nobody is inside.
  bool Close();
  void Open();
  void AwaitEmpty(Instant deadline);

 private:
  std::mutex mutex_;
  std::condition_variable emptied_;
  int closings_ = 0;
  int inside_ = 0;
};

// Wakes one thread. A ring while it is awake ends its next sleep at once.
class Bell {
 public:
  void Ring();
  void SleepUntil(Instant deadline);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool rung_ = false;
};

// Threads that start within this scope take none of the program's signals.
class ScopedSignalBlock {
 public:
  ScopedSignalBlock();
  ScopedSignalBlock(const ScopedSignalBlock&) = delete;
  ScopedSignalBlock& operator=(const ScopedSignalBlock&) = delete;
  ~ScopedSignalBlock();

 private:
  sigset_t before_{};
};

// Starts a thread that runs `round` when the bell rings, and at the time that its last round
// returned, until `running` closes.
void StartRounds(const char* name, Bell& bell, Gate& running, std::function<Instant()> round);

}  // namespace mb::preload
