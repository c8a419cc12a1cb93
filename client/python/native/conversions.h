#pragma once

#include <concepts>
#include <cstring>
#include <memory>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "client/python/native/interpreter.h"

// Converts between C values and Python objects. A struct becomes a dict, an array a sequence, and
// an address an int. A struct can be converted once struct_fields.h lists its fields in kFields.
// Everything here needs the GIL.
namespace mb::python {

// One member of a C struct, with its key in the dict.
template <typename Struct, typename Member>
struct Field {
  const char* name;
  Member Struct::*member;
};

// Two members of a C struct, a pointer and a count, that Python sees as one sequence. With `void`
// elements it sees bytes.
template <typename Struct, typename Element>
struct ListField {
  const char* name;
  const Element* Struct::*first;
  size_t Struct::*count;
};

template <typename Struct>
inline constexpr std::nullptr_t kFields = nullptr;

template <typename Struct>
concept Record = !std::is_null_pointer_v<decltype(kFields<Struct>)>;

// A zeroed value, with its struct_size set if it has one.
template <typename Value>
Value Zeroed() {
  Value value{};
  if constexpr (requires { value.struct_size; }) value.struct_size = sizeof value;
  return value;
}

// Owns the arrays and strings that C values from FromPython point to.
class ArgumentStorage {
 public:
  template <typename Element>
  std::span<Element> Array(size_t count) {
    const auto array = std::make_shared<std::vector<Element>>(count);
    blocks_.push_back(array);
    return *array;
  }
  std::span<const char> Bytes(PyObject* bytes);
  const char* Text(PyObject* text);

 private:
  std::vector<std::shared_ptr<void>> blocks_;
  std::vector<Ref> objects_;
};

template <typename Value>
Value FromPython(PyObject* object, ArgumentStorage& storage);

template <typename Element>
std::span<Element> ReadList(PyObject* sequence, ArgumentStorage& storage) {
  const Ref items = Own(PySequence_Tuple(sequence));
  const std::span<Element> array = storage.Array<Element>(PyTuple_Size(items.get()));
  for (Py_ssize_t i = 0; i < std::ssize(array); ++i) {
    array[i] = FromPython<Element>(PyTuple_GetItem(items.get(), i), storage);
  }
  return array;
}

template <typename Struct, typename Member>
void Read(const Field<Struct, Member>& field, PyObject* item, Struct& into,
          ArgumentStorage& storage) {
  into.*field.member = FromPython<Member>(item, storage);
}

template <typename Struct, typename Element>
void Read(const ListField<Struct, Element>& field, PyObject* item, Struct& into,
          ArgumentStorage& storage) {
  const auto list = [&] {
    if constexpr (std::is_void_v<Element>) {
      return storage.Bytes(item);
    } else {
      return ReadList<Element>(item, storage);
    }
  }();
  into.*field.first = list.data();
  into.*field.count = list.size();
}

// A key that is absent or None leaves its field zero.
template <Record Struct>
Struct ReadRecord(PyObject* dict, ArgumentStorage& storage) {
  if (PyDict_Check(dict) == 0) Raise(PyExc_TypeError, "%R is not a dict", dict);
  auto record = Zeroed<Struct>();
  const auto read = [&](const auto& field) {
    PyObject* item = PyDict_GetItemString(dict, field.name);
    if (item != nullptr && item != Py_None) Read(field, item, record, storage);
  };
  std::apply([&](const auto&... fields) { (read(fields), ...); }, kFields<Struct>);
  return record;
}

template <std::integral Integer>
Integer ReadInteger(PyObject* object) {
  const Ref index = Own(PyNumber_Index(object));
  const auto wide = [&] {
    if constexpr (std::is_signed_v<Integer>) {
      return PyLong_AsLongLong(index.get());
    } else {
      return PyLong_AsUnsignedLongLong(index.get());
    }
  }();
  if (PyErr_Occurred() != nullptr || !std::in_range<Integer>(wide)) {
    Raise(PyExc_ValueError, "%R is out of range for %s integer of %zu bits", object,
          std::is_signed_v<Integer> ? "an" : "an unsigned", 8 * sizeof(Integer));
  }
  return static_cast<Integer>(wide);
}

// None is a null pointer.
template <typename Value>
Value FromPython(PyObject* object, ArgumentStorage& storage) {
  using Target = std::remove_const_t<std::remove_pointer_t<Value>>;
  if constexpr (std::is_integral_v<Value>) {
    return ReadInteger<Value>(object);
  } else if constexpr (Record<Value>) {
    return ReadRecord<Value>(object, storage);
  } else if (object == Py_None) {
    return nullptr;
  } else if constexpr (std::is_void_v<Target>) {
    return reinterpret_cast<void*>(ReadInteger<uintptr_t>(object));
  } else if constexpr (std::is_same_v<Target, char>) {
    return storage.Text(object);
  } else if constexpr (Record<Target>) {
    return &(storage.Array<Target>(1)[0] = ReadRecord<Target>(object, storage));
  } else {
    return ReadList<Target>(object, storage).data();
  }
}

template <typename Value>
Ref ToPython(const Value& value);

template <typename Struct, typename Member>
Ref Write(const Field<Struct, Member>& field, const Struct& from) {
  return ToPython(from.*field.member);
}

template <typename Struct, typename Element>
Ref Write(const ListField<Struct, Element>& field, const Struct& from) {
  const Element* first = from.*field.first;
  const auto count = static_cast<Py_ssize_t>(first == nullptr ? 0 : from.*field.count);
  if constexpr (std::is_void_v<Element>) {
    return Own(PyBytes_FromStringAndSize(static_cast<const char*>(first), count));
  } else {
    Ref tuple = Own(PyTuple_New(count));
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyTuple_SetItem(tuple.get(), i, ToPython(first[i]).release());
    }
    return tuple;
  }
}

template <typename Value>
Ref ToPython(const Value& value) {
  if constexpr (Record<Value>) {
    Ref dict = Own(PyDict_New());
    const auto write = [&](const auto& field) {
      if (PyDict_SetItemString(dict.get(), field.name, Write(field, value).get()) != 0) {
        throw PythonError();
      }
    };
    std::apply([&](const auto&... fields) { (write(fields), ...); }, kFields<Value>);
    return dict;
  } else if constexpr (std::is_convertible_v<Value, const char*>) {
    const char* text = value;
    if (text == nullptr) text = "";
    const auto size = static_cast<Py_ssize_t>(std::strlen(text));
    return Own(PyUnicode_DecodeUTF8(text, size, "surrogateescape"));
  } else if constexpr (std::is_array_v<Value>) {
    return Own(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(value), sizeof value));
  } else if constexpr (std::is_pointer_v<Value>) {
    return Own(PyLong_FromVoidPtr(value));
  } else if constexpr (std::is_signed_v<Value>) {
    return Own(PyLong_FromLongLong(value));
  } else {
    return Own(PyLong_FromUnsignedLongLong(value));
  }
}

}  // namespace mb::python
