// Keeps a pod's programs to the GPU in $MEMBROKER_GPU. The container runtime does that for an
// ordinary container, but a privileged one sees every GPU, and the device plugin cannot tell which
// kind it serves. It does not set CUDA_VISIBLE_DEVICES itself, because some programs fail on a UUID
// there.

#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "client/preload/shim/driver_symbols.h"

namespace mb::preload {
namespace {

int CountReachableGpus() {
  constexpr int kMostGpus = 64;
  int count = 0;
  for (int minor = 0; minor < kMostGpus; ++minor) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%d", minor);
    if (access(path, R_OK | W_OK) == 0) ++count;
  }
  return count;
}

// Before main, so that the program reads the same as the driver, and has no other thread yet.
[[gnu::constructor]] void ShowOnlyThePodsGpu() {
  const char* gpu = getenv("MEMBROKER_GPU");
  if (gpu == nullptr || getenv("CUDA_VISIBLE_DEVICES") != nullptr) return;
  const int error = errno;
  // Shells define a setenv of their own, which does not work yet.
  const auto set = reinterpret_cast<decltype(&setenv)>(NextDlsym()(RTLD_NEXT, "setenv"));
  if (CountReachableGpus() != 1) set("CUDA_VISIBLE_DEVICES", gpu, 0);
  errno = error;
}

}  // namespace
}  // namespace mb::preload
