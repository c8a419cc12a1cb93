#include "client/python/native/interpreter.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace mb::python {
namespace {

std::atomic<bool> exiting = false;
thread_local bool exits_python = false;
// The threads that have seen Python alive, but do not have the GIL yet.
std::atomic<int> entering = 0;
std::atomic<unsigned> forks = 0;

[[gnu::constructor]] void WatchForks() {
  pthread_atfork(nullptr, nullptr, [] {
    ++forks;
    entering = 0;
  });
}

}  // namespace

SavedError SavedError::Take() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  SavedError saved;
  saved.type_ = Ref(type);
  saved.value_ = Ref(value);
  saved.traceback_ = Ref(traceback);
  return saved;
}

bool EnterPython(PyGILState_STATE& state) {
  ++entering;
  const bool open = (!exiting || exits_python) && Py_IsInitialized() != 0;
  if (open) state = PyGILState_Ensure();
  --entering;
  return open;
}

// Callbacks that are under way are not waited for: one may never return.
void BeginExit() {
  exits_python = true;
  exiting = true;
  WithoutGil([] {
    while (entering > 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
    return 0;
  });
}

void DecRefOnAnyThread(void* object) {
  WithGil([object] {
    SavedError passing = SavedError::Take();
    Py_DecRef(static_cast<PyObject*>(object));
    passing.Restore();
  });
}

unsigned ForkCount() { return forks; }

}  // namespace mb::python
