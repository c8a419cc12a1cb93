#include "common/cuda/driver.h"

#include <dlfcn.h>

#include <atomic>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"

namespace mb {
namespace {

absl::StatusOr<Driver> Open() {
  Driver driver;
  driver.library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver.library == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the NVIDIA driver cannot be loaded (%s)", dlerror()));
  }
  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function& member, const char* symbol) {
    member = reinterpret_cast<Function>(dlsym(driver.library, symbol));
    if (member == nullptr) missing = symbol;
  };
#define MB_DRIVER_FIND(member, symbol, parameters) find(driver.member, symbol);
  MB_DRIVER_CALLS(MB_DRIVER_FIND)
#undef MB_DRIVER_FIND
  if (missing != nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver has no %s; install one for CUDA 12.0 or later", missing));
  }
  if (const absl::Status status = driver.Check(driver.Init(0), "cuInit"); !status.ok()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the NVIDIA driver found no usable GPU (%s)", status.message()));
  }
  return driver;
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Load() {
  // Never destroyed: other threads may still call the driver while the process exits.
  static std::atomic<const Driver*> loaded = nullptr;
  if (const Driver* known = loaded) return known;
  MB_ASSIGN_OR_RETURN(const Driver driver, Open());
  static const Driver* const kept = new Driver(driver);
  return loaded = kept;
}

absl::Status Driver::Check(CUresult result, const char* call) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* name = nullptr;
  if (GetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown error";
  const char* cause = result == CUDA_ERROR_DEVICE_UNAVAILABLE
                          ? ": the GPU may be in exclusive-process mode and taken, or in "
                            "prohibited mode; see `nvidia-smi -q -d COMPUTE`"
                          : "";
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrFormat("%s failed with %s (%d)%s", call, name, static_cast<int>(result), cause)};
}

absl::StatusOr<std::string> Driver::Uuid(CUdevice device) const {
  CUuuid uuid{};
  MB_RETURN_IF_ERROR(Check(DeviceGetUuid(&uuid, device), "cuDeviceGetUuid"));
  return FormatUuid(uuid);
}

std::string FormatUuid(const CUuuid& uuid) {
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof uuid.bytes});
  for (const size_t at : {20, 16, 12, 8}) text.insert(at, "-");
  return "GPU-" + text;
}

}  // namespace mb
