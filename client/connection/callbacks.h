#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "common/base/bytes.h"
#include "common/events/event.h"

// Holders for the callbacks that an application installs on a client. Both classes are thread-safe,
// and call and destroy a callback with no lock held.
namespace mb::connection {

// The callback that hears of a refused allocation, and decides whether to try again.
class FailureCallback {
 public:
  using Function = std::function<FailureAction(const FailureInfo&)>;

  // One installed function. `generation` counts the installations, and `latched` means that the
  // function has panicked and is not called again. It stays valid after it has been replaced.
  struct Installation {
    Function function;
    uint64_t generation = 0;
    std::atomic<bool> latched = false;
  };

  // Returns the new generation, or 0 if `function` is empty and so removes the callback.
  uint64_t Install(Function function);

  // Null if there is none.
  std::shared_ptr<Installation> Installed() const;
  // Null also inside the callback, so that an allocation there does not recurse into it.
  std::shared_ptr<Installation> ForThisThread() const;

  // Calls `installation`, unless it is latched. Latches it if it throws or answers
  // kCallbackPanicked.
  FailureAction Ask(Installation& installation, const FailureInfo& failure) const;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<Installation> installed_;
  uint64_t generations_ = 0;
};

// A callback that is asked to free memory on a device.
class PressureCallback {
 public:
  using Function = std::function<void(DeviceIndex, Bytes)>;

  // Returns once the old function is not running, unless that is the caller.
  void Install(Function function);
  bool installed() const;
  bool RunsInThisThread() const;

  // Calls the function, if there is one. Only one thread may do so at a time. An exception from the
  // function is ignored: it has simply freed less.
  void Ask(DeviceIndex device, Bytes bytes);

 private:
  mutable std::mutex mutex_;
  std::condition_variable returned_;
  std::shared_ptr<Function> installed_;
  std::thread::id runner_;
  uint64_t finished_calls_ = 0;
};

}  // namespace mb::connection
