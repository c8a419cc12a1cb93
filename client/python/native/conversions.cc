#include "client/python/native/conversions.h"

namespace mb::python {

std::span<const char> ArgumentStorage::Bytes(PyObject* bytes) {
  char* first = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(bytes, &first, &size) != 0) throw PythonError();
  objects_.push_back(NewRef(bytes));
  return {first, static_cast<size_t>(size)};
}

const char* ArgumentStorage::Text(PyObject* text) {
  if (PyUnicode_Check(text) == 0) Raise(PyExc_TypeError, "%R is not a string", text);
  const Ref encoded = Own(PyUnicode_AsEncodedString(text, "utf-8", "surrogateescape"));
  const std::span<const char> bytes = Bytes(encoded.get());
  if (std::strlen(bytes.data()) != bytes.size()) {
    Raise(PyExc_ValueError, "%R holds a null character; leave that out", text);
  }
  return bytes.data();
}

}  // namespace mb::python
