#include "client/connection/callbacks.h"

#include <utility>

namespace mb::connection {
namespace {

// The failure callbacks that this thread is inside, innermost first.
struct CallbackFrame {
  const FailureCallback* callback;
  const CallbackFrame* outer;
};
thread_local const CallbackFrame* innermost = nullptr;

// Returns whether `body` threw.
template <typename Body>
bool Throws(const Body& body) {
  try {
    body();
    return false;
  } catch (...) {
    return true;
  }
}

}  // namespace

uint64_t FailureCallback::Install(Function function) {
  std::shared_ptr<Installation> other;
  if (function) other = std::make_shared<Installation>();
  if (other) other->function = std::move(function);
  const std::lock_guard lock(mutex_);
  if (other) other->generation = ++generations_;
  installed_.swap(other);
  return installed_ ? installed_->generation : 0;
}

std::shared_ptr<FailureCallback::Installation> FailureCallback::Installed() const {
  const std::lock_guard lock(mutex_);
  return installed_;
}

std::shared_ptr<FailureCallback::Installation> FailureCallback::ForThisThread() const {
  for (const CallbackFrame* frame = innermost; frame != nullptr; frame = frame->outer) {
    if (frame->callback == this) return nullptr;
  }
  return Installed();
}

FailureAction FailureCallback::Ask(Installation& installation, const FailureInfo& failure) const {
  if (installation.latched) return FailureAction::kCallbackPanicked;
  FailureAction action = FailureAction::kDecline;
  const CallbackFrame frame{this, innermost};
  innermost = &frame;
  const bool threw = Throws([&] { action = installation.function(failure); });
  innermost = frame.outer;
  if (threw || action == FailureAction::kCallbackPanicked) {
    installation.latched = true;
    return FailureAction::kCallbackPanicked;
  }
  const bool retries = action == FailureAction::kRetry || action == FailureAction::kTrimAndRetry;
  return retries ? action : FailureAction::kDecline;
}

void PressureCallback::Install(Function function) {
  auto other = function ? std::make_shared<Function>(std::move(function)) : nullptr;
  std::unique_lock lock(mutex_);
  installed_.swap(other);
  if (runner_ == std::thread::id() || runner_ == std::this_thread::get_id()) return;
  returned_.wait(lock, [&, finished = finished_calls_] { return finished_calls_ != finished; });
}

bool PressureCallback::installed() const {
  const std::lock_guard lock(mutex_);
  return installed_ != nullptr;
}

bool PressureCallback::RunsInThisThread() const {
  const std::lock_guard lock(mutex_);
  return runner_ == std::this_thread::get_id();
}

void PressureCallback::Ask(DeviceIndex device, Bytes bytes) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<Function> function = installed_;
  if (!function) return;
  runner_ = std::this_thread::get_id();
  lock.unlock();
  Throws([&] { (*function)(device, bytes); });
  function.reset();
  lock.lock();
  runner_ = {};
  ++finished_calls_;
  returned_.notify_all();
}

}  // namespace mb::connection
