#include "client/preload/agent/base/log.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string_view>

#include "common/base/clock.h"

namespace mb::preload {

void PrintLine(const std::string& line) {
  const std::string text = "membroker: " + line + "\n";
  while (write(STDERR_FILENO, text.data(), text.size()) < 0 && errno == EINTR) {
  }
}

bool IsEnvFlagSet(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

bool Debugging() {
  static const bool on = IsEnvFlagSet("MEMBROKER_DEBUG");
  return on;
}

void PrintTimedLine(const std::string& line) {
  const uint64_t micros = SystemClock().WallNanos() / 1000;
  PrintLine(
      absl::StrFormat("%d.%06d [%d] %s", micros / 1'000'000, micros % 1'000'000, getpid(), line));
}

}  // namespace mb::preload
