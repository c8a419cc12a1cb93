#include "client/python/native/handle.h"

#include <cstring>

#include "client/python/native/errors.h"

namespace mb::python {
namespace {

struct Handle {
  PyObject base;
  const char* what;
  std::shared_ptr<Resource> resource;  // Null once it is closed.
};

PyTypeObject* handle_type = nullptr;

Handle& Cast(PyObject* object) { return *reinterpret_cast<Handle*>(object); }

void Deallocate(PyObject* self) {
  const std::shared_ptr<Resource> last = std::move(Cast(self).resource);
  std::destroy_at(&Cast(self).resource);
  PyObject_Free(self);
  Py_DecRef(reinterpret_cast<PyObject*>(handle_type));
}

PyObject* Close(PyObject* self, PyObject* /*no arguments*/) {
  return Serve([self] {
    const std::shared_ptr<Resource> resource = std::move(Cast(self).resource);
    if (resource.use_count() == 1) Check(resource->End());
    return Share(Py_None);
  });
}

PyObject* Pin(PyObject* self, PyObject* /*no arguments*/) {
  return Serve([self] { return NewHandle(Use(self, Cast(self).what)); });
}

PyObject* Keep(PyObject* self, PyObject* object) {
  return Serve([=] {
    Use(self, Cast(self).what)->Keep(Share(object));
    return Share(Py_None);
  });
}

PyObject* Address(PyObject* self, void* /*closure*/) {
  return Serve([self] { return Own(PyLong_FromVoidPtr(Use(self, Cast(self).what)->pointer())); });
}

PyObject* Closed(PyObject* self, void* /*closure*/) {
  return PyBool_FromLong(Cast(self).resource ? 0 : 1);
}

}  // namespace

membroker_status Resource::End() {
  const Ender end = std::exchange(end_, nullptr);
  if (!end || inherited() || Py_IsInitialized() == 0) return MEMBROKER_OK;
  return WithoutGil(end);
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
  handle_type = reinterpret_cast<PyTypeObject*>(Share(type.get()).release());
  return type;
}

Ref NewHandle(std::shared_ptr<Resource> resource) {
  Ref handle = Own(PyType_GenericAlloc(handle_type, 0));
  Cast(handle.get()).what = resource->what();
  std::construct_at(&Cast(handle.get()).resource, std::move(resource));
  return handle;
}

std::shared_ptr<Resource> Use(PyObject* handle, const char* what) {
  if (Py_TYPE(handle) != handle_type || std::strcmp(Cast(handle).what, what) != 0) {
    Raise(PyExc_TypeError, "%R is not a %s", handle, what);
  }
  const std::shared_ptr<Resource>& resource = Cast(handle).resource;
  if (!resource) RaiseClosed(what);
  if (resource->inherited()) RaiseInherited(what);
  return resource;
}

const char* ClosedKind(PyObject* handle) {
  return Cast(handle).resource ? nullptr : Cast(handle).what;
}

}  // namespace mb::python
