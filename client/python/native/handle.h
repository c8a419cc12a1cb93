#pragma once

#include <functional>
#include <memory>

#include "client/python/native/interpreter.h"
#include "membroker/base.h"

// The Python type Handle, which wraps an object of the C API. Such an object must not be used
// during or after the call that destroys it, whereas Python code may close anything at any time. So
// a Handle shares its NativeObject with the calls that are under way, and whichever lets go last
// destroys it. Everything here needs the GIL.
namespace mb::python {

// Owns one object of the C API, such as a buffer or a heap's block.
class NativeObject {
 public:
  using Destroyer = std::function<membroker_status()>;

  // `kind` names the object's type, such as "buffer". `destroy` runs without the GIL. `parent` is
  // kept alive until this object has been destroyed.
  NativeObject(const char* kind, void* pointer, Destroyer destroy,
               std::shared_ptr<NativeObject> parent = nullptr)
      : kind_(kind), pointer_(pointer), parent_(std::move(parent)), destroy_(std::move(destroy)) {}
  NativeObject(const NativeObject&) = delete;
  NativeObject& operator=(const NativeObject&) = delete;
  ~NativeObject() { Destroy(); }

  const char* kind() const { return kind_; }
  void* pointer() const { return pointer_; }
  const NativeObject& parent() const { return *parent_; }
  // Whether this process is a forked child of the one that made the object.
  bool inherited() const { return fork_count_ != ForkCount(); }

  // Keeps the Python `object` alive for as long as this NativeObject.
  void Keep(Ref object) { kept_ = std::move(object); }
  // Destroys the C object, on the first call only. It does nothing in a forked child, or while
  // Python exits: the process's death gives everything back.
  membroker_status Destroy();
  void SetDestroyer(Destroyer destroy) { destroy_ = std::move(destroy); }

 private:
  const char* const kind_;
  void* const pointer_;
  const std::shared_ptr<NativeObject> parent_;
  const unsigned fork_count_ = ForkCount();
  Destroyer destroy_;
  Ref kept_;
};

// Creates the type Handle. Call it once.
Ref MakeHandleType();

Ref NewHandle(std::shared_ptr<NativeObject> native);

// The NativeObject of `handle`. Raises unless `handle` is an open Handle of that `kind`.
std::shared_ptr<NativeObject> Use(PyObject* handle, const char* kind);

// The kind of `handle` if it has been closed, else null. Use() must have accepted `handle` before.
const char* ClosedKind(PyObject* handle);

}  // namespace mb::python
