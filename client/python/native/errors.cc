#include "client/python/native/errors.h"

#include <string>

#include "client/python/native/struct_fields.h"

namespace mb::python {
namespace {

// No code of the library's.
constexpr membroker_status kClosed = -1;

[[noreturn]] void RaiseCode(membroker_status code, const std::string& message,
                            const Ref& failure = NewRef(Py_None)) {
  const Ref module = Own(PyImport_ImportModule("membroker._base.errors"));
  const Ref error = Own(PyObject_CallMethod(module.get(), "from_code", "iOO", code,
                                            ToPython(message.c_str()).get(), failure.get()));
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  throw PythonError();
}

}  // namespace

void Check(membroker_status code) {
  if (code == MEMBROKER_OK) return;
  // Both are read before Python runs, because a finalizer may call the library.
  const std::string message = membroker_last_error();
  auto failure = Zeroed<membroker_failure_info>();
  if (membroker_last_failure(&failure) == MEMBROKER_OK) RaiseCode(code, message, ToPython(failure));
  RaiseCode(code, message);
}

void Check(const absl::Status& status) {
  if (status.ok()) return;
  RaiseCode(
      absl::IsInvalidArgument(status) ? MEMBROKER_ERROR_INVALID_ARGUMENT : MEMBROKER_ERROR_INTERNAL,
      std::string(status.message()));
}

void RaiseClosed(const char* kind) {
  RaiseCode(kClosed, std::string("the ") + kind + " is closed, and cannot be used any more");
}

void RaiseInherited(const char* kind) {
  RaiseCode(MEMBROKER_ERROR_FORKED, std::string("a forked child cannot use its parent's ") + kind +
                                        "; start the child with the method 'spawn'");
}

}  // namespace mb::python
