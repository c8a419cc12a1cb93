#pragma once

#include <sys/types.h>

#include "absl/status/statusor.h"
#include "client/cli/run/signals.h"
#include "common/os/unique_fd.h"

// `membroker run` is two processes. The *supervisor* is the one that the caller started. It stands
// for the command, so that signals, job control and the exit status work as if the shell had
// started the command directly. Its child, the *holder* (job_holder.h), has the job and is the
// command's parent.
namespace mb::cli {

// What the holder sends to the supervisor. The first report says that the command's process is
// there. That process waits for one byte from the supervisor before it runs the command.
struct CommandReport {
  pid_t pid = 0;
  // In the first report: the command leads a process group, which stands for the supervisor's.
  bool own_group = false;
  // In later reports: the command has stopped, been continued or ended.
  int wait_status = 0;
  // Once it has ended: whether the holder stays for other processes. If so, the holder closes the
  // socket when it has nothing more to print.
  bool holder_stays = false;
  // If its number is set, the report says only that the holder has got this signal.
  CaughtSignal signal;
};

// Forks the holder, and returns in it, with its socket to the supervisor. This process becomes the
// supervisor, and returns only with an error. It forwards signals to the command, stops when the
// command does, and ends as the command does. If the holder ends first, it ends as the
// holder did. Until the holder calls HoldJob, it is killed if the supervisor ends.
// Threads: there must be only one.
absl::StatusOr<UniqueFd> ForkHolderAndSupervise();

// Empty if this process has none.
UniqueFd OpenControllingTerminal();

// Points a standard stream at /dev/null. If `run` kept the stream open, the other end of a pipe
// would not notice when the command closes its copy.
void RedirectToNull(int stream);

}  // namespace mb::cli
