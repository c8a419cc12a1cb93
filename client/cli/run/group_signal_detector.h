#pragma once

#include <sys/types.h>

#include "common/os/unique_fd.h"

namespace mb::cli {

// Tells a signal to this process from one to its whole group, which the kernel reports alike. It is
// an idle child in the same group, with every signal blocked.
// Ownership: the child ends with this object, or with this process.
// Threads: the one that made it, which must have every signal blocked at that time.
class GroupSignalDetector {
 public:
  GroupSignalDetector();
  GroupSignalDetector(const GroupSignalDetector&) = delete;
  GroupSignalDetector& operator=(const GroupSignalDetector&) = delete;
  ~GroupSignalDetector();

  // Whether the child got `signal` since it was last asked about it. False if it cannot tell.
  bool WasSentToGroup(int signal);

 private:
  pid_t pid_ = -1;
  UniqueFd socket_;
};

}  // namespace mb::cli
