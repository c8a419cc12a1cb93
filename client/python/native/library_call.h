#pragma once

#include <vector>

#include "client/python/native/errors.h"
#include "client/python/native/handle.h"
#include "membroker/interrupt.h"

namespace mb::python {

// One call of the library from Python. Its waits end when a signal handler raises, as Ctrl-C's
// does, or when another thread closes a handle that it uses. It lives on the stack of a thread that
// has the GIL.
class LibraryCall {
 public:
  LibraryCall();
  LibraryCall(const LibraryCall&) = delete;
  LibraryCall& operator=(const LibraryCall&) = delete;
  ~LibraryCall();

  // The pointer of `handle`, which stays valid for as long as this lasts.
  void* Use(PyObject* handle, const char* kind);

  // Has the innermost call of this thread fail with the exception that is set.
  static void Interrupt();

  // Raises what interrupted the call, or else the error behind `code`.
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
