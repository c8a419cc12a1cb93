#pragma once

#include "absl/status/status.h"
#include "membroker/base.h"

// Raises the C API's errors as the exceptions of membroker/_base/errors.py. Each function needs the
// GIL. To raise means to set the Python exception and throw PythonError.
namespace mb::python {

// Unless `code` is OK, raises the error of this thread's latest failed library call.
void Check(membroker_status code);
// The same for an error of the parsers or the driver table.
void Check(const absl::Status& status);

// `kind` names the type of handle, such as "buffer". RaiseInherited is for a handle that a forked
// child has from its parent.
[[noreturn]] void RaiseClosed(const char* kind);
[[noreturn]] void RaiseInherited(const char* kind);

}  // namespace mb::python
