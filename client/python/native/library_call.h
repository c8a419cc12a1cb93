#pragma once

#include <vector>

#include "client/python/native/errors.h"
#include "client/python/native/handle.h"
#include "membroker/interrupt.h"

namespace mb::python {

// Makes one call from Python into libmembroker interruptible. A wait inside the call ends when a
// Python signal handler raises, as that of Ctrl-C does, or when another thread closes a handle that
// the call uses.
// Threads: create it on the stack of a thread that has the GIL.
class LibraryCall {
 public:
  LibraryCall();
  LibraryCall(const LibraryCall&) = delete;
  LibraryCall& operator=(const LibraryCall&) = delete;
  ~LibraryCall();

  // Returns the C pointer inside `handle`, and keeps it valid until this LibraryCall is destroyed.
  // Raises unless `handle` is an open Handle of that `kind`.
  void* Use(PyObject* handle, const char* kind);

  // Takes the Python exception that is set, and makes this thread's innermost LibraryCall fail with
  // it.
  static void Interrupt();

  // Raises the exception that interrupted the call, if any, or else the error for `code` unless
  // that is OK.
  void Finish(membroker_status code);

 private:
  struct Used {
    PyObject* handle;
    std::shared_ptr<NativeObject> native;
  };

  static int32_t Interrupted(void* call);
  const char* ClosedKind() const;

  LibraryCall* const outer_;
  const membroker_interrupt_check outer_check_;
  std::vector<Used> used_;
  SavedError interruption_;
};

}  // namespace mb::python
