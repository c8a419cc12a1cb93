#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

#include <new>
#include <utility>

// Helpers for working with CPython from C++: owned references, exceptions, taking and releasing the
// GIL, and staying safe while the interpreter exits.
namespace mb::python {

// Thrown once a Python exception has been set.
struct PythonError {};

// Runs `body`, which may take the GIL. While Python exits, it kills any thread that asks for the
// GIL by unwinding its stack, which would abort the process at the first noexcept frame. This
// catches that unwinding, and leaves the thread asleep instead. UBSan is off here because the
// unwinding has no exception object, which it would take for a null reference.
template <typename Body>
__attribute__((no_sanitize("undefined"))) void HangIfThreadIsKilled(const Body& body) noexcept {
  try {
    body();
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

// Owns one reference to a Python object. The destructor needs the GIL, and leaks the reference once
// Python is exiting.
class Ref {
 public:
  Ref() = default;
  // Takes over a new reference, which may be null.
  explicit Ref(PyObject* object) : object_(object) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_ != nullptr && Py_IsInitialized() != 0)
      HangIfThreadIsKilled([this] { Py_DecRef(object_); });
  }

  explicit operator bool() const { return object_ != nullptr; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

// Takes over the new reference that a CPython function has returned. Throws PythonError if it is
// null.
inline Ref Own(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return Ref(result);
}

inline Ref NewRef(PyObject* object) { return Ref(Py_NewRef(object)); }

template <typename... Arguments>
[[noreturn]] void Raise(PyObject* type, const char* format, Arguments... arguments) {
  PyErr_Format(type, format, arguments...);
  throw PythonError();
}

// An exception that was taken out of its thread, to be raised later.
class SavedError {
 public:
  // Takes the exception that is set, if there is one.
  static SavedError Take();

  explicit operator bool() const { return static_cast<bool>(type_); }
  void Restore() { PyErr_Restore(type_.release(), value_.release(), traceback_.release()); }

 private:
  Ref type_, value_, traceback_;
};

// The boundary of a function that Python calls. Runs `body`, which returns a Ref, and turns a C++
// exception into a null result with the Python exception set.
template <typename Body>
PyObject* CalledFromPython(const Body& body) {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

// Runs `body` with the GIL released. Every call of libmembroker that may block goes through this,
// so the library's threads can wait for the GIL without deadlock.
template <typename Body>
auto WithoutGil(const Body& body) {
  PyThreadState* const thread = PyEval_SaveThread();
  auto result = body();
  HangIfThreadIsKilled([thread] { PyEval_RestoreThread(thread); });
  return result;
}

// Takes the GIL in any thread, unless Python has begun to exit.
bool EnterPython(PyGILState_STATE& state);

// Runs `body` with the GIL, unless Python has begun to exit. `body` must not throw.
template <typename Body>
void WithGil(const Body& body) noexcept {
  HangIfThreadIsKilled([&] {
    PyGILState_STATE state{};
    if (!EnterPython(state)) return;
    body();
    PyGILState_Release(state);
  });
}

// The package registers this with `atexit`. From then on, EnterPython fails in every thread but the
// exiting one.
void BeginExit();

// Drops a reference to `object`, in any thread and at any time.
void DecRefOnAnyThread(void* object);

// How many forks lie between the first process that loaded this module and the present one.
unsigned ForkCount();

}  // namespace mb::python
