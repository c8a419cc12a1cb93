// What the archives that SelfContained.cmake links in need besides.

#include <unwind.h>

#include <cstdio>

// The linker's --wrap=stderr gives these names to libc's variable and to all references to it.
extern FILE* libc_stderr __asm__("__real_stderr");
FILE* own_stderr __asm__("__wrap_stderr");

namespace {

// It runs before the archives' own constructors.
[[gnu::constructor(101)]] void PrepareArchives() {
  own_stderr = libc_stderr;
  // An exception from a program's callback, or pthread_exit, is unwound by the program's libgcc,
  // which calls our private one for our frames. That aborts unless it has unwound something before.
  _Unwind_Backtrace([](_Unwind_Context* /*frame*/, void* /*user*/) { return _URC_END_OF_STACK; },
                    nullptr);
}

}  // namespace
