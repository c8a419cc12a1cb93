#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "common/base/text.h"
#include "common/os/unique_fd.h"

namespace mb::fuzz {

// Each target defines this. It aborts if the input breaks a promise.
void Try(std::string_view input);

inline void Require(bool holds, std::string_view promise) {
  if (holds) return;
  static_cast<void>(std::fprintf(stderr, "broken: %s\n", Printable(promise).c_str()));
  std::abort();
}

inline void RequireOk(const absl::Status& status) {
  if (!status.ok()) Require(false, status.ToString());
}

// Whatever the input was, an error about it is one short line that is safe on a terminal.
inline void RequireClear(const absl::Status& error) {
  const std::string message(error.message());
  Require(!message.empty() && message.size() < 4096, "an error has a readable length: " + message);
  Require(Printable(message) == message, "an error is printable: " + message);
}

// For readers that take a path.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes) : file_(memfd_create("input", MFD_CLOEXEC)) {
    Require(write(file_.get(), bytes.data(), bytes.size()) == std::ssize(bytes),
            "the input is stored");
  }

  int fd() const { return file_.get(); }
  std::string path() const { return "/proc/self/fd/" + std::to_string(fd()); }

 private:
  UniqueFd file_;
};

}  // namespace mb::fuzz
