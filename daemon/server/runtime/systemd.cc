#include "daemon/server/runtime/systemd.h"

#include <dlfcn.h>
#include <systemd/sd-daemon.h>

#include <algorithm>
#include <cstdlib>

#include "common/base/text.h"
#include "daemon/base/log.h"

namespace mb::server::systemd {
namespace {

template <typename Function>
Function* Load(const char* name) {
  static void* const library = dlopen("libsystemd.so.0", RTLD_NOW | RTLD_LOCAL);
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) {
    LogWarning(std::string("cannot talk to systemd without ") + name + "; install libsystemd0");
  }
  return reinterpret_cast<Function*>(function);
}

std::vector<std::pair<std::string, int>> ListPassed() {
  std::vector<std::pair<std::string, int>> passed;
  if (std::getenv("LISTEN_FDS") == nullptr) return passed;
  auto* const list = Load<decltype(sd_listen_fds_with_names)>("sd_listen_fds_with_names");
  char** names = nullptr;
  const int count = list != nullptr ? list(/*unset_environment=*/0, &names) : 0;
  if (count < 0) {
    LogWarning(std::string(ErrnoError(-count, "cannot take systemd's descriptors").message()));
  }
  for (int i = 0; i < count; ++i) {
    passed.emplace_back(names[i], SD_LISTEN_FDS_START + i);
    std::free(names[i]);
  }
  std::free(names);
  return passed;
}

}  // namespace

bool IsListening() { return std::getenv("NOTIFY_SOCKET") != nullptr; }

absl::Status Notify(const std::string& lines, int descriptor) {
  if (!IsListening()) return absl::OkStatus();
  static auto* const send = Load<decltype(sd_pid_notify_with_fds)>("sd_pid_notify_with_fds");
  if (send == nullptr) return absl::FailedPreconditionError("libsystemd is missing");
  const int result =
      send(/*pid=*/0, /*unset_environment=*/0, lines.c_str(), &descriptor, descriptor < 0 ? 0 : 1);
  return result < 0 ? ErrnoError(-result, "cannot notify systemd") : absl::OkStatus();
}

std::optional<Duration> WatchdogTime() {
  auto* const ask =
      IsListening() ? Load<decltype(sd_watchdog_enabled)>("sd_watchdog_enabled") : nullptr;
  uint64_t limit = 0;
  if (ask == nullptr || ask(/*unset_environment=*/0, &limit) <= 0) return std::nullopt;
  return std::min<std::chrono::microseconds>(std::chrono::microseconds(limit),
                                             std::chrono::hours(24));
}

std::vector<std::pair<std::string, int>> PassedDescriptors() {
  static const auto passed = ListPassed();
  return passed;
}

}  // namespace mb::server::systemd
