#include "client/python/native/library_call.h"

namespace mb::python {
namespace {

thread_local Call* innermost = nullptr;

}  // namespace

Call::Call()
    : outer_(std::exchange(innermost, this)),
      outer_check_(membroker_set_interrupt_check({Interrupted, this})) {}

Call::~Call() {
  membroker_set_interrupt_check(outer_check_);
  innermost = outer_;
}

void* Call::Use(PyObject* handle, const char* what) {
  used_.push_back({handle, python::Use(handle, what)});
  return used_.back().resource->pointer();
}

void Call::Interrupt() {
  SavedError error = SavedError::Take();
  if (innermost != nullptr && !innermost->interruption_) {
    innermost->interruption_ = std::move(error);
  }
}

void Call::Finish(membroker_status code) {
  if (interruption_) {
    interruption_.Restore();
    throw Raised();
  }
  if (code == MEMBROKER_ERROR_CANCELLED && ClosedKind() != nullptr) RaiseClosed(ClosedKind());
  Check(code);
}

int32_t Call::Interrupted(void* call) {
  const Call& self = *static_cast<Call*>(call);
  bool interrupted = false;
  WithGil([&] {
    if (!self.interruption_ && PyErr_CheckSignals() != 0) Interrupt();
    interrupted = self.interruption_ || self.ClosedKind() != nullptr;
  });
  return interrupted ? 1 : 0;
}

const char* Call::ClosedKind() const {
  for (const Used& used : used_) {
    if (const char* kind = python::ClosedKind(used.handle)) return kind;
  }
  return nullptr;
}

}  // namespace mb::python
