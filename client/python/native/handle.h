#pragma once

#include <functional>
#include <memory>

#include "client/python/native/interpreter.h"
#include "membroker/base.h"

// The Python type Handle. A handle of the C API must not be used during or after the call that ends
// it, whereas Python code may close anything at any time. So a Handle shares its Resource with the
// calls that are under way, and the last of them ends it. Everything here needs the GIL.
namespace mb::python {

class Resource {
 public:
  using Ender = std::function<membroker_status()>;

  // `what` is a word such as "buffer", and tells the kinds apart. `end` runs without the GIL.
  // `parent` outlives it.
  Resource(const char* what, void* pointer, Ender end, std::shared_ptr<Resource> parent = nullptr)
      : what_(what), pointer_(pointer), parent_(std::move(parent)), end_(std::move(end)) {}
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  ~Resource() { End(); }

  const char* what() const { return what_; }
  void* pointer() const { return pointer_; }
  const Resource& parent() const { return *parent_; }
  bool inherited() const { return forks_ != Forks(); }

  // Keeps `object` alive until the resource has ended.
  void Keep(Ref object) { kept_ = std::move(object); }
  // Acts once. It does nothing while Python exits: the process's death gives everything back.
  membroker_status End();
  void EndWith(Ender end) { end_ = std::move(end); }

 private:
  const char* const what_;
  void* const pointer_;
  const std::shared_ptr<Resource> parent_;
  const unsigned forks_ = Forks();
  Ender end_;
  Ref kept_;
};

// Makes the type. Call it once.
Ref MakeHandleType();

Ref NewHandle(std::shared_ptr<Resource> resource);

// The resource of `handle`. Raises unless that is an open Handle of the kind `what`.
std::shared_ptr<Resource> Use(PyObject* handle, const char* what);

// Null while `handle`, which Use has accepted, is open; then the word for its kind.
const char* ClosedKind(PyObject* handle);

}  // namespace mb::python
