#include "client/preload/agent/caches/python_caches.h"

#include <dlfcn.h>
#include <unistd.h>

#include <memory>

#include "client/preload/agent/base/log.h"

namespace mb::preload {
namespace {

// With `cudaMallocAsync` as its allocator, PyTorch's cache is one of the driver's pools.
constexpr char kScript[] = R"(
import sys

def torch_cuda():
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return None
    backend = getattr(cuda, "get_allocator_backend", lambda: "native")()
    return cuda if backend == "native" else None

def cupy_pool():
    get = getattr(sys.modules.get("cupy"), "get_default_memory_pool", None)
    return get and get()

def read(device):
    used = reserved = activity = 0
    cuda, pool = torch_cuda(), cupy_pool()
    if cuda is not None:
        stats = cuda.memory_stats_as_nested_dict(device)
        allocated = stats["allocated_bytes"]["all"]
        used += allocated["current"]
        reserved += stats["reserved_bytes"]["all"]["current"]
        activity += allocated["allocated"] + allocated["freed"]
    if pool is not None:
        used += pool.used_bytes()
        reserved += pool.total_bytes()
    return used, reserved, activity

def empty(device):
    cuda, pool = torch_cuda(), cupy_pool()
    if pool is not None:
        pool.free_all_blocks()
    if cuda is not None:
        cuda.empty_cache()
)";

// From Python's stable ABI.
constexpr int kFileInput = 257;
constexpr int kNoArguments = 4;
struct MethodDefinition {
  const char* name;
  void* (*function)(void* self, void* arguments);
  int flags;
  const char* doc;
};

}  // namespace

// clang-format off
#define MB_PYTHON_CALLS(X)                                            \
  X(int, Py_IsInitialized, ())                                        \
  X(int, Py_AddPendingCall, (int (*)(void*), void*))                  \
  X(int, PyGILState_Check, ())                                        \
  X(int, PyGILState_Ensure, ())                                       \
  X(void, PyGILState_Release, (int))                                  \
  X(void*, PyEval_SaveThread, ())                                     \
  X(void, PyEval_RestoreThread, (void*))                              \
  X(void*, PyRun_StringFlags, (const char*, int, void*, void*, void*)) \
  X(void*, PyDict_New, ())                                            \
  X(void*, PyDict_GetItemString, (void*, const char*))                \
  X(void*, PyImport_ImportModule, (const char*))                      \
  X(void*, PyCFunction_NewEx, (MethodDefinition*, void*, void*))      \
  X(void*, PyObject_CallFunction, (void*, const char*, ...))          \
  X(void*, PyObject_CallMethod, (void*, const char*, const char*, ...)) \
  X(int, PyArg_ParseTuple, (void*, const char*, ...))                 \
  X(void*, Py_BuildValue, (const char*, ...))                         \
  X(void, Py_DecRef, (void*))                                         \
  X(void, PyErr_Clear, ())
// clang-format on

struct PythonCaches::Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments form a declaration.
#define MB_PYTHON_MEMBER(result, symbol, parameters) result(*symbol) parameters = nullptr;
  MB_PYTHON_CALLS(MB_PYTHON_MEMBER)
#undef MB_PYTHON_MEMBER

  bool Find() {
    bool whole = true;
#define MB_PYTHON_FIND(result, symbol, parameters) \
  whole = whole && ((symbol) = reinterpret_cast<decltype(symbol)>(dlsym(RTLD_DEFAULT, #symbol)));
    MB_PYTHON_CALLS(MB_PYTHON_FIND)
#undef MB_PYTHON_FIND
    if (!whole) dlerror();
    return whole;
  }

  const pid_t process = getpid();
};

// A thread that takes the GIL while Python exits is unwound by force, which aborts the process. The
// exit handler that prevents this needs the GIL to be registered, so the main thread is left to do
// that: Python runs its pending calls before its exit handlers, at the latest.
void PythonCaches::Connect() {
  if (api_ != nullptr) return;
  auto api = std::make_unique<Api>();
  if (!api->Find() || api->Py_IsInitialized() == 0) return;
  const Api* none = nullptr;
  if (!api_.compare_exchange_strong(none, api.get())) return;
  const auto pending = [](void* self) {
    static_cast<PythonCaches*>(self)->StopAtExit();
    return 0;
  };
  if (api.release()->Py_AddPendingCall(pending, this) != 0) alive_.Close();
}

void PythonCaches::StopAtExit() {
  static PythonCaches* const self = this;
  static MethodDefinition stop = {"membroker_stop",
                                  [](void*, void*) {
                                    const Api& api = *self->api_;
                                    if (getpid() == api.process) {
                                      self->WithoutGil([] {
                                        self->before_stop_();
                                        self->Stop();
                                      });
                                    }
                                    return api.Py_BuildValue("");
                                  },
                                  kNoArguments, nullptr};

  const Api& api = *api_;
  if (getpid() != api.process) return;
  void* module = api.PyImport_ImportModule("atexit");
  void* function = module == nullptr ? nullptr : api.PyCFunction_NewEx(&stop, nullptr, nullptr);
  void* result =
      function == nullptr ? nullptr : api.PyObject_CallMethod(module, "register", "O", function);
  if (result == nullptr) {
    api.PyErr_Clear();
    WithoutGil([this] { Stop(); });
  }
  for (void* object : {result, function, module}) api.Py_DecRef(object);
}

void PythonCaches::Stop() {
  alive_.Close();
  alive_.AwaitEmpty(kNever);
}

void PythonCaches::WithoutGil(const std::function<void()>& wait) const {
  const Api* api = api_;
  if (api == nullptr || api->Py_IsInitialized() == 0 || api->PyGILState_Check() == 0) return wait();
  void* thread = api->PyEval_SaveThread();
  wait();
  api->PyEval_RestoreThread(thread);
}

void* PythonCaches::CallScript(const char* function, CUdevice device) {
  const Api& api = *api_;
  if (script_ == nullptr && (script_ = api.PyDict_New()) != nullptr) {
    api.Py_DecRef(api.PyRun_StringFlags(kScript, kFileInput, script_, script_, nullptr));
    api.PyErr_Clear();
  }
  void* callable = script_ == nullptr ? nullptr : api.PyDict_GetItemString(script_, function);
  void* result = callable == nullptr ? nullptr : api.PyObject_CallFunction(callable, "i", device);
  if (result == nullptr) Debug("the framework's cache raised an exception in '%s'", function);
  return result;
}

std::optional<CacheCounters> PythonCaches::Read(CUdevice device) {
  const Api& api = *api_;
  const ClosableSection::Entry entry(alive_);
  if (!entry || api.Py_IsInitialized() == 0) return std::nullopt;
  const int gil = api.PyGILState_Ensure();
  unsigned long long used = 0;
  unsigned long long reserved = 0;
  unsigned long long activity = 0;
  // A wait may have begun while the GIL was awaited, and would hold up the reading with the GIL.
  const bool waiting = daemon_.tracker(device).state().waiting_since != kNever;
  void* result = waiting ? nullptr : CallScript("read", device);
  const bool read =
      result != nullptr && api.PyArg_ParseTuple(result, "KKK", &used, &reserved, &activity) != 0;
  api.PyErr_Clear();
  api.Py_DecRef(result);
  api.PyGILState_Release(gil);
  if (!read) return std::nullopt;
  return CacheCounters{Bytes(used), Bytes(reserved), activity};
}

void PythonCaches::Empty(CUdevice device) {
  // A free waits for the device. If a kernel never ends, that must not keep Python from exiting.
  cuda_.CtxSynchronize();
  const Api& api = *api_;
  const ClosableSection::Entry entry(alive_);
  if (!entry || api.Py_IsInitialized() == 0) return;
  const int gil = api.PyGILState_Ensure();
  api.Py_DecRef(CallScript("empty", device));
  api.PyErr_Clear();
  api.PyGILState_Release(gil);
}

}  // namespace mb::preload
