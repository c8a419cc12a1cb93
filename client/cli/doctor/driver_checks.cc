#include "client/cli/doctor/driver_checks.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "client/cli/base/output.h"
#include "common/base/text.h"
#include "common/cuda/driver.h"
#include "common/cuda/hardware.h"

namespace mb::cli {
namespace {

constexpr const char* kAfterAnUpgrade =
    "the driver's libraries and its kernel module differ, as after an upgrade; reboot, or reload "
    "the "
    "module";

std::string DriverFix(absl::string_view error) {
  const auto has = [&](const char* part) { return absl::StrContains(error, part); };
  if (has("cannot be loaded")) {
    return "install the NVIDIA driver, or give the container its libraries (`--gpus all`); without "
           "a GPU, start membrokerd with --backend host";
  }
  if (has("has no cu")) return "install a driver for CUDA 12.0 or later (525 and up)";
  if (has("DRIVER_MISMATCH")) return kAfterAnUpgrade;
  if (has("STUB_LIBRARY")) return "take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH";
  if (has("SYSTEM_NOT_READY")) return "start nvidia-fabricmanager, in the driver's own version";
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES"); visible && has("NO_DEVICE")) {
    return absl::StrFormat("CUDA_VISIBLE_DEVICES is %s, which hides every GPU; unset it",
                           Quote(visible));
  }
  if (std::string barred = DescribeBarredDeviceFile(); !barred.empty()) return barred;
  return "see `nvidia-smi` and `dmesg`; a container also needs the files /dev/nvidia*";
}

template <typename Function>
Function* SymbolOf(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

}  // namespace

Finding CheckDriver() {
  const absl::StatusOr<const Driver*> loaded = Driver::Load();
  int count = 0;
  const absl::Status status =
      loaded.ok() ? (*loaded)->Check((*loaded)->DeviceGetCount(&count), "cuDeviceGetCount")
                  : loaded.status();
  if (!status.ok()) {
    return Finding::Failed(std::string(status.message()), DriverFix(status.message()));
  }
  std::string detail = "this process sees " + Plural(count, "GPU");
  auto* const get_version = SymbolOf<CUresult(int*)>((*loaded)->library, "cuDriverGetVersion");
  if (int version = 0; get_version != nullptr && get_version(&version) == CUDA_SUCCESS) {
    detail += absl::StrFormat(", with CUDA %d.%d", version / 1000, version % 1000 / 10);
  }
  return Finding::Ok(detail);
}

Finding CheckNvml() {
  constexpr int kVersionMismatch = 18;
  const auto lacking = [](const std::string& cause, const char* fix) {
    return Finding::Warning(
        cause + "; a daemon without NVML cannot name the processes that hold unmanaged memory",
        fix);
  };
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  auto* const init = library == nullptr ? nullptr : SymbolOf<int()>(library, "nvmlInit_v2");
  if (init == nullptr) {
    return lacking(dlerror(),
                   "install the driver's libnvidia-ml.so.1; in a container, add `utility` to "
                   "NVIDIA_DRIVER_CAPABILITIES");
  }
  if (const int result = init(); result != 0) {
    return lacking(absl::StrFormat("nvmlInit failed with %d", result),
                   result == kVersionMismatch
                       ? kAfterAnUpgrade
                       : "run `nvidia-smi`, which uses NVML and names the cause");
  }
  std::array<char, 80> version{};
  auto* const get_version = SymbolOf<int(char*, unsigned)>(library, "nvmlSystemGetDriverVersion");
  const bool known = get_version != nullptr && get_version(version.data(), version.size()) == 0;
  return Finding::Ok(known ? absl::StrFormat("it answers, for driver %s", version.data())
                           : "it answers");
}

}  // namespace mb::cli
