#pragma once

#include <atomic>
#include <cstdint>

namespace mb::device {

// Publishes which driver call one thread is making, so that another thread can detect a call that
// never returns.
// Threads: one at a time calls Track(); any may call Current().
class DriverCallTracker {
 public:
  struct CurrentCall {
    uint64_t number = 0;
    const char* purpose = nullptr;  // Such as "allocate memory". Null between calls.
  };

  // Runs `call` and returns its result. `purpose` must be a string literal.
  template <typename Function>
  auto Track(const char* purpose, Function call) {
    ++number_;
    purpose_ = purpose;
    auto result = call();
    purpose_ = nullptr;
    return result;
  }

  CurrentCall Current() const { return {number_, purpose_}; }

 private:
  std::atomic<uint64_t> number_ = 0;
  std::atomic<const char*> purpose_ = nullptr;
};

}  // namespace mb::device
