#pragma once

#include "absl/status/status.h"
#include "membroker/base.h"

// Raising the exceptions of membroker/_base/errors.py. Each needs the GIL.
namespace mb::python {

// Unless `code` is OK, raises this thread's latest failed call of the library.
void Check(membroker_status code);
// The same for an error of the parsers or the driver table.
void Check(const absl::Status& status);

// `what` is a word such as "buffer".
[[noreturn]] void RaiseClosed(const char* kind);
[[noreturn]] void RaiseInherited(const char* kind);

}  // namespace mb::python
