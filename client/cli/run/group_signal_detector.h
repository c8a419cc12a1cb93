#pragma once

#include <sys/types.h>

#include <optional>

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
  // The same for SIGKILL, which ends the child.
  bool WasGroupKilled();

  // Moves the child to another process group of this session.
  void MoveTo(pid_t group) const;

  // For an owner that waits for all of its children, and so may reap this one.
  pid_t pid() const { return pid_; }
  void OnReaped() { pid_ = -1; }

 private:
  // Nothing if the child does not answer.
  std::optional<bool> Ask(int signal);

  pid_t pid_ = -1;
  UniqueFd socket_;
};

}  // namespace mb::cli
