#include "client/python/native/handle.h"

#include <cstring>

#include "client/python/native/errors.h"

namespace mb::python {
namespace {

struct Handle {
  PyObject base;
  const char* kind;
  std::shared_ptr<NativeObject> native;  // Null once it is closed.
};

PyTypeObject* handle_type = nullptr;

Handle& Cast(PyObject* object) { return *reinterpret_cast<Handle*>(object); }

void Deallocate(PyObject* self) {
  const std::shared_ptr<NativeObject> last = std::move(Cast(self).native);
  std::destroy_at(&Cast(self).native);
  PyObject_Free(self);
  Py_DecRef(reinterpret_cast<PyObject*>(handle_type));
}

PyObject* Close(PyObject* self, PyObject* /*no arguments*/) {
  return CalledFromPython([self] {
    const std::shared_ptr<NativeObject> native = std::move(Cast(self).native);
    if (native.use_count() == 1) Check(native->Destroy());
    return NewRef(Py_None);
  });
}

PyObject* Pin(PyObject* self, PyObject* /*no arguments*/) {
  return CalledFromPython([self] { return NewHandle(Use(self, Cast(self).kind)); });
}

PyObject* Keep(PyObject* self, PyObject* object) {
  return CalledFromPython([=] {
    Use(self, Cast(self).kind)->Keep(NewRef(object));
    return NewRef(Py_None);
  });
}

PyObject* Address(PyObject* self, void* /*closure*/) {
  return CalledFromPython(
      [self] { return Own(PyLong_FromVoidPtr(Use(self, Cast(self).kind)->pointer())); });
}

PyObject* Closed(PyObject* self, void* /*closure*/) {
  return PyBool_FromLong(Cast(self).native ? 0 : 1);
}

}  // namespace

membroker_status NativeObject::Destroy() {
  const Destroyer destroy = std::exchange(destroy_, nullptr);
  if (!destroy || inherited() || Py_IsInitialized() == 0) return MEMBROKER_OK;
  return WithoutGil(destroy);
}

Ref MakeHandleType() {
  static PyMethodDef methods[] = {{"close", Close, METH_NOARGS, nullptr},
                                  {"pin", Pin, METH_NOARGS, nullptr},
                                  {"keep", Keep, METH_O, nullptr},
                                  {}};
  static PyGetSetDef properties[] = {{"address", Address}, {"closed", Closed}, {}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(Deallocate)},
                                {Py_tp_methods, methods},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec = {"membroker._native.Handle", sizeof(Handle), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  Ref type = Own(PyType_FromSpec(&spec));
  handle_type = reinterpret_cast<PyTypeObject*>(NewRef(type.get()).release());
  return type;
}

Ref NewHandle(std::shared_ptr<NativeObject> native) {
  Ref handle = Own(PyType_GenericAlloc(handle_type, 0));
  Cast(handle.get()).kind = native->kind();
  std::construct_at(&Cast(handle.get()).native, std::move(native));
  return handle;
}

std::shared_ptr<NativeObject> Use(PyObject* handle, const char* kind) {
  if (Py_TYPE(handle) != handle_type || std::strcmp(Cast(handle).kind, kind) != 0) {
    Raise(PyExc_TypeError, "%R is not a %s", handle, kind);
  }
  const std::shared_ptr<NativeObject>& native = Cast(handle).native;
  if (!native) RaiseClosed(kind);
  if (native->inherited()) RaiseInherited(kind);
  return native;
}

const char* ClosedKind(PyObject* handle) {
  return Cast(handle).native ? nullptr : Cast(handle).kind;
}

}  // namespace mb::python
