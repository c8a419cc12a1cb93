#pragma once

#include <sys/types.h>

#include "common/os/unique_fd.h"

namespace mb::cli {

// Tells whether a signal was sent to this process alone or to its whole process group; the kernel
// reports both alike. `membroker run` forwards only the first kind, since its command has got the
// second already. The detector forks an idle child in the same group, with every signal blocked,
// and asks it whether the signal is pending there too.
// Ownership: the child ends with this object, or with this process.
// Threads: the one that made it, which must have every signal blocked at that time.
class GroupSignalDetector {
 public:
  GroupSignalDetector();
  GroupSignalDetector(const GroupSignalDetector&) = delete;
  GroupSignalDetector& operator=(const GroupSignalDetector&) = delete;
  ~GroupSignalDetector();

  // Whether the child has got `signal` since the last call for that signal. False if the child does
  // not answer.
  bool WasSentToGroup(int signal);

 private:
  pid_t pid_ = -1;
  UniqueFd socket_;
};

}  // namespace mb::cli
