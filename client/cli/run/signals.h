#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>

#include "absl/status/statusor.h"

// The signal handling that the two processes of `membroker run` share: the supervisor and the
// holder. It changes the handlers of the whole process.
// Threads: the main one.
namespace mb::cli {

// Saves which signals were blocked or ignored when this process started. Call it first in main.
void SaveInheritedSignals();

// Put that state back. Both are safe between fork and exec.
void RestoreInheritedHandlers();
void RestoreInheritedMask();

// Blocks every signal in this thread, and installs handlers for all but the faults, such as
// SIGSEGV. Returns a descriptor for NextSignal(), which stays open for good, and which is readable
// while a signal waits.
absl::StatusOr<int> BlockAndCatchSignals();
void UnblockSignals();

struct CaughtSignal {
  int number = 0;
  pid_t sender = 0;
};

// The oldest signal that was caught and not yet taken, apart from SIGCHLD, which only makes the
// descriptor readable.
std::optional<CaughtSignal> NextSignal(int signals);

// Stops this process by SIGTSTP, SIGTTIN or SIGTTOU, and returns once it is continued. It does not
// stop if `cancelled` returns true, or if a SIGCONT comes after that call has begun. Nor does the
// kernel let these signals stop a member of an orphaned process group.
void StopSelf(int signal, const std::function<bool()>& cancelled);

// Ends this process with the exit code, or by the signal, that `wait_status` has.
[[noreturn]] void ExitLike(int wait_status);

}  // namespace mb::cli
