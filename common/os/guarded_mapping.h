#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"

namespace mb {

// A shared, writable mapping of a file that outlives the file being cut short. The access that
// would have raised SIGBUS finds private zeros instead, as does every later one.
// The first one installs a handler for that signal, so this is for programs, not for libraries.
// Threads: any.
class GuardedMapping {
 public:
  static absl::StatusOr<std::unique_ptr<GuardedMapping>> Map(int file, size_t size);

  GuardedMapping(const GuardedMapping&) = delete;
  GuardedMapping& operator=(const GuardedMapping&) = delete;
  ~GuardedMapping();

  void* data() const { return data_; }
  // Whether it no longer maps the file.
  bool detached() const { return detached_; }
  // Puts private zeros in the file's place. It is safe in a signal handler.
  bool Detach();

  bool Holds(const void* address) const;

 private:
  GuardedMapping(void* data, size_t size) : data_(data), size_(size) {}

  void* const data_;
  const size_t size_;
  std::atomic<bool> detached_ = false;
};

}  // namespace mb
