// membroker._native: the C API for the package's Python code. _native.pyi has its signatures.

#include "client/python/native/binding.h"
#include "common/base/size_spec.h"

namespace mb::python {
namespace {

SizeSpec ReadSize(CallContext& context) {
  const absl::StatusOr<SizeSpec> size = ParseSize(context.storage.Text(context.Next()));
  Check(size.status());
  return *size;
}

Ref ParseLimit(CallContext& context) {
  const SizeSpec size = ReadSize(context);
  return ToPython(size.is_share()
                      ? membroker_size{MEMBROKER_SIZE_MILLIONTHS, size.millionths()}
                      : membroker_size{MEMBROKER_SIZE_BYTES, size.Resolve(Bytes()).count()});
}

// Takes the text and the device's total.
Ref ParseBytes(CallContext& context) {
  const SizeSpec size = ReadSize(context);
  return ToPython(size.Resolve(Bytes(ReadInteger<uint64_t>(context.Next()))).count());
}

Ref ParseNanoseconds(CallContext& context) {
  const absl::StatusOr<Duration> span = ParseDuration(context.storage.Text(context.Next()));
  Check(span.status());
  return ToPython(span->count());
}

Ref Exit(CallContext& /*context*/) {
  BeginExit();
  return NewRef(Py_None);
}

// Never destroyed, because the module's functions point into it.
PyMethodDef* Functions() {
  static auto* const all = new std::vector<PyMethodDef>;
  if (!all->empty()) return all->data();
  *all = {Define<ParseLimit>("parse_limit"), Define<ParseBytes>("parse_bytes"),
          Define<ParseNanoseconds>("parse_nanoseconds"), Define<Exit>("begin_exit")};
  for (const auto& more : {CApiFunctions(), CallbackFunctions(), ArrayExportFunctions()}) {
    all->insert(all->end(), more.begin(), more.end());
  }
  all->emplace_back();
  return all->data();
}

Ref MakeModule() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "membroker._native", nullptr, -1,
                                   Functions()};
  Ref module = Own(PyModule_Create(&definition));
  const auto add = [&](const char* name, const Ref& value) {
    if (PyModule_AddObjectRef(module.get(), name, value.get()) != 0) throw PythonError();
  };
  add("Handle", MakeHandleType());
  add("Bytes", MakeBytesType());
  add("version", ToPython(membroker_version()));
  return module;
}

}  // namespace
}  // namespace mb::python

PyMODINIT_FUNC PyInit__native() { return mb::python::CalledFromPython(mb::python::MakeModule); }
