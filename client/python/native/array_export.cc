// Exports memory to array libraries without a copy: DLPack capsules, the buffer protocol, and
// making the consumer's stream wait for the producer's.

#include "client/python/native/binding.h"
#include "client/python/native/buffer_protocol.h"
#include "common/base/status_macros.h"
#include "common/cuda/driver.h"

namespace mb::python {
namespace {

// DLPack's ABI, declared here because Debian 12's dlpack.h has no versioned tensor.
struct DlpackTensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct LegacyTensor {
  static constexpr const char* kCapsule = "dltensor";
  DlpackTensor tensor;
  void* context;
  void (*deleter)(LegacyTensor*);
};

struct VersionedTensor {
  static constexpr const char* kCapsule = "dltensor_versioned";
  static constexpr uint64_t kReadOnly = 1;
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  DlpackTensor tensor;
};

// All that one capsule stands for. Its consumer may delete it in any thread, at any time.
template <typename Managed>
struct Export {
  static void Delete(Managed* managed) {
    const std::unique_ptr<Export> self(static_cast<Export*>(managed->context));
    DecRefOnAnyThread(self->owner.release());
  }

  // A consumer renames the capsule, and so takes it over.
  static void DeleteUnused(PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, Managed::kCapsule) == 0) return;
    Delete(static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kCapsule)));
  }

  Managed managed{};
  ArgumentStorage extents;
  Ref owner;
};

// Takes the owner, address, device type and id, type code, bits and lanes, shape and strides, and
// for a versioned capsule its minor version and whether it is read-only.
template <typename Managed>
Ref MakeCapsule(CallContext& context) {
  auto made = std::make_unique<Export<Managed>>();
  made->owner = NewRef(context.Next());
  Managed& managed = made->managed;
  managed.context = made.get();
  managed.deleter = Export<Managed>::Delete;
  DlpackTensor& tensor = managed.tensor;
  tensor.data = Parameter<void*>(context).Argument();
  tensor.device_type = ReadInteger<int32_t>(context.Next());
  tensor.device_id = ReadInteger<int32_t>(context.Next());
  tensor.type_code = ReadInteger<uint8_t>(context.Next());
  tensor.type_bits = ReadInteger<uint8_t>(context.Next());
  tensor.type_lanes = ReadInteger<uint16_t>(context.Next());
  const std::span<int64_t> shape = ReadList<int64_t>(context.Next(), made->extents);
  tensor.rank = static_cast<int32_t>(shape.size());
  tensor.shape = shape.data();
  tensor.strides = ReadList<int64_t>(context.Next(), made->extents).data();
  if constexpr (std::is_same_v<Managed, VersionedTensor>) {
    managed.major = 1;
    managed.minor = ReadInteger<uint32_t>(context.Next());
    managed.flags = ReadInteger<int32_t>(context.Next()) != 0 ? Managed::kReadOnly : 0;
  }
  Ref capsule = Own(PyCapsule_New(&managed, Managed::kCapsule, Export<Managed>::DeleteUnused));
  std::ignore = made.release();
  return capsule;
}

// Runs `act(driver)` in the primary context of `ordinal`, which the library has retained too.
template <typename Act>
Ref OnDevice(int ordinal, const Act& act) {
  Check(WithoutGil([&]() -> absl::Status {
    MB_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
    CUdevice device = 0;
    CUcontext context = nullptr;
    MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGet(&device, ordinal), "cuDeviceGet"));
    MB_RETURN_IF_ERROR(
        driver->Check(driver->PrimaryCtxRetain(&context, device), "cuDevicePrimaryCtxRetain"));
    absl::Status status = [&] {
      const ScopedContext current(*driver, context);
      const ScopedRelaxedCapture relaxed(*driver);
      return act(*driver);
    }();
    driver->PrimaryCtxRelease(device);
    return status;
  }));
  return NewRef(Py_None);
}

// Takes a device and two streams, and makes the second wait for the work now in the first.
Ref OrderStreams(CallContext& context) {
  const int device = ReadInteger<int>(context.Next());
  auto* first = static_cast<CUstream>(Parameter<void*>(context).Argument());
  auto* second = static_cast<CUstream>(Parameter<void*>(context).Argument());
  return OnDevice(device, [=](const Driver& driver) -> absl::Status {
    CUevent event = nullptr;
    MB_RETURN_IF_ERROR(
        driver.Check(driver.EventCreate(&event, CU_EVENT_DISABLE_TIMING), "cuEventCreate"));
    absl::Status status = driver.Check(driver.EventRecord(event, first), "cuEventRecord");
    if (status.ok()) {
      status = driver.Check(driver.StreamWaitEvent(second, event, 0), "cuStreamWaitEvent");
    }
    driver.EventDestroy(event);
    return status;
  });
}

Ref Synchronize(CallContext& context) {
  return OnDevice(ReadInteger<int>(context.Next()), [](const Driver& driver) {
    return driver.Check(driver.CtxSynchronize(), "cuCtxSynchronize");
  });
}

// The view refers to the BufferExport that `_lend` makes, and so outlasts the closing of `self`.
int GetBuffer(PyObject* self, BufferView* view, int flags) {
  view->owner = nullptr;
  const auto asks = [flags](int all) { return (flags & all) == all; };
  // NumPy's constructor asks for any contiguous bytes, and then keeps only `self`.
  const bool keeps_self = asks(kBufferAnyContiguous);
  const bool typed = asks(kBufferFormat | kBufferShape) && !asks(kBufferFortranContiguous);
  Ref loan(PyObject_CallMethod(self, "_lend", "ii", keeps_self ? 1 : 0, typed ? 1 : 0));
  PyObject* region = nullptr;
  unsigned long long address = 0;
  Py_ssize_t size = 0;
  int read_only = 0;
  char* format = nullptr;
  Py_ssize_t item_size = 0;
  int rank = 0;
  unsigned long long extents = 0;
  PyObject* extents_owner = nullptr;
  if (!loan || PyArg_ParseTuple(loan.get(), "OKnpsniKO", &region, &address, &size, &read_only,
                                &format, &item_size, &rank, &extents, &extents_owner) == 0) {
    return -1;
  }
  if (read_only != 0 && asks(kBufferWritable)) {
    PyErr_SetString(PyExc_BufferError, "the memory is read-only");
    return -1;
  }
  *view = {.address = reinterpret_cast<void*>(address),
           .owner = loan.release(),
           .size = size,
           .item_size = 1,
           .read_only = read_only,
           .rank = 1,
           .format = asks(kBufferFormat) ? "B" : nullptr,
           .shape = asks(kBufferShape) ? &view->size : nullptr,
           .strides = asks(kBufferStrides) ? &view->item_size : nullptr};
  if (typed) {
    view->format = format;
    view->item_size = item_size;
    view->rank = rank;
    view->shape = rank > 0 ? reinterpret_cast<Py_ssize_t*>(extents) : nullptr;
    view->strides = rank > 0 && asks(kBufferStrides) ? view->shape + rank : nullptr;
  }
  return 0;
}

// Without one, NumPy takes the bytes to last as long as the object, and lets go of the view.
void ReleaseBuffer(PyObject* /*self*/, BufferView* /*view*/) {}

}  // namespace

std::vector<PyMethodDef> ArrayExportFunctions() {
  return {Define<MakeCapsule<LegacyTensor>>("legacy_capsule"),
          Define<MakeCapsule<VersionedTensor>>("versioned_capsule"),
          Define<OrderStreams>("order_streams"), Define<Synchronize>("synchronize")};
}

Ref MakeBytesType() {
  static PyType_Slot slots[] = {{kGetBufferSlot, reinterpret_cast<void*>(GetBuffer)},
                                {kReleaseBufferSlot, reinterpret_cast<void*>(ReleaseBuffer)},
                                {}};
  static PyType_Spec spec = {"membroker._native.Bytes", sizeof(PyObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return Own(PyType_FromSpec(&spec));
}

}  // namespace mb::python
