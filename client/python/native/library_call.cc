#include "client/python/native/library_call.h"

namespace mb::python {
namespace {

thread_local LibraryCall* innermost = nullptr;

}  // namespace

LibraryCall::LibraryCall()
    : outer_(std::exchange(innermost, this)),
      outer_check_(membroker_set_interrupt_check({Interrupted, this})) {}

LibraryCall::~LibraryCall() {
  membroker_set_interrupt_check(outer_check_);
  innermost = outer_;
}

void* LibraryCall::Use(PyObject* handle, const char* kind) {
  used_.push_back({handle, python::Use(handle, kind)});
  return used_.back().native->pointer();
}

void LibraryCall::Interrupt() {
  SavedError error = SavedError::Take();
  if (innermost != nullptr && !innermost->interruption_) {
    innermost->interruption_ = std::move(error);
  }
}

void LibraryCall::Finish(membroker_status code) {
  if (interruption_) {
    interruption_.Restore();
    throw PythonError();
  }
  if (code == MEMBROKER_ERROR_CANCELLED && ClosedKind() != nullptr) RaiseClosed(ClosedKind());
  Check(code);
}

int32_t LibraryCall::Interrupted(void* call) {
  const LibraryCall& self = *static_cast<LibraryCall*>(call);
  bool interrupted = false;
  WithGil([&] {
    if (!self.interruption_ && PyErr_CheckSignals() != 0) Interrupt();
    interrupted = self.interruption_ || self.ClosedKind() != nullptr;
  });
  return interrupted ? 1 : 0;
}

const char* LibraryCall::ClosedKind() const {
  for (const Used& used : used_) {
    if (const char* kind = python::ClosedKind(used.handle)) return kind;
  }
  return nullptr;
}

}  // namespace mb::python
