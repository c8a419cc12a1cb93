#pragma once

#include <atomic>
#include <cstdint>

namespace mb::device {

// Shows another thread which call into the driver one thread is making, so that it can tell when
// that never returns.
// Threads: one at a time makes the calls; any may look.
class CallWatch {
 public:
  struct Call {
    uint64_t number = 0;
    const char* purpose = nullptr;  // Such as "allocate memory". Null between calls.
  };

  template <typename Function>
  auto Make(const char* purpose, Function call) {
    ++number_;
    purpose_ = purpose;
    auto result = call();
    purpose_ = nullptr;
    return result;
  }

  Call Look() const { return {number_, purpose_}; }

 private:
  std::atomic<uint64_t> number_ = 0;
  std::atomic<const char*> purpose_ = nullptr;
};

}  // namespace mb::device
