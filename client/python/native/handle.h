#pragma once

#include <functional>
#include <memory>

#include "client/python/native/interpreter.h"
#include "membroker/base.h"

// The Python type Handle. A handle of the C API must not be used during or after the call that ends
// it, whereas Python code may close anything at any time. So a Handle shares its Resource with the
// calls that are under way, and the last of them ends it. Everything here needs the GIL.
namespace mb::python {

class NativeObject {
 public:
  using Destroyer = std::function<membroker_status()>;

  // `what` is a word such as "buffer", and tells the kinds apart. `end` runs without the GIL.
  // `parent` outlives it.
  NativeObject(const char* kind, void* pointer, Destroyer destroy,
               std::shared_ptr<NativeObject> parent = nullptr)
      : kind_(kind), pointer_(pointer), parent_(std::move(parent)), destroy_(std::move(destroy)) {}
  NativeObject(const NativeObject&) = delete;
  NativeObject& operator=(const NativeObject&) = delete;
  ~NativeObject() { Destroy(); }

  const char* kind() const { return kind_; }
  void* pointer() const { return pointer_; }
  const NativeObject& parent() const { return *parent_; }
  bool inherited() const { return fork_count_ != ForkCount(); }

  // Keeps `object` alive until the resource has ended.
  void Keep(Ref object) { kept_ = std::move(object); }
  // Acts once. It does nothing while Python exits: the process's death gives everything back.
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

// Makes the type. Call it once.
Ref MakeHandleType();

Ref NewHandle(std::shared_ptr<NativeObject> native);

// The resource of `handle`. Raises unless that is an open Handle of the kind `what`.
std::shared_ptr<NativeObject> Use(PyObject* handle, const char* kind);

// Null while `handle`, which Use has accepted, is open; then the word for its kind.
const char* ClosedKind(PyObject* handle);

}  // namespace mb::python
