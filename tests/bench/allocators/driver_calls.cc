#include "tests/bench/allocators/driver_calls.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>

namespace mb::bench {
namespace {

// From cupti_callbacks.h, which the build does not need.
constexpr int kDriverApi = 1;
constexpr int kEnter = 0;
using Callback = void(void* user, int domain, uint32_t call, const int* site);

std::atomic<uint64_t> calls = 0;

void Count(void* /*user*/, int /*domain*/, uint32_t /*call*/, const int* site) {
  if (*site == kEnter) ++calls;
}

bool Subscribe() {
  const char* path = std::getenv("MEMBROKER_CUPTI");
  void* library = dlopen(path != nullptr ? path : "libcupti.so", RTLD_NOW);
  if (library == nullptr) return false;
  auto* const subscribe =
      reinterpret_cast<int (*)(void**, Callback*, void*)>(dlsym(library, "cuptiSubscribe"));
  auto* const enable =
      reinterpret_cast<int (*)(uint32_t, void*, int)>(dlsym(library, "cuptiEnableDomain"));
  void* subscriber = nullptr;
  return subscribe != nullptr && enable != nullptr && subscribe(&subscriber, Count, nullptr) == 0 &&
         enable(1, subscriber, kDriverApi) == 0;
}

}  // namespace

std::optional<uint64_t> DriverCalls() {
  static const bool counting = Subscribe();
  return counting ? std::optional(calls.load()) : std::nullopt;
}

}  // namespace mb::bench
