#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/os/job_environment.h"
#include "common/os/unique_fd.h"

// The holder of `membroker run` (see supervisor.h) is the process that made the job, and whose
// client keeps the job in being. It is a child subreaper: the kernel makes it the parent of every
// orphan below it. So it is an ancestor of all of the job's processes, and stays until the last has
// ended.
namespace mb::cli {

struct HeldCommand {
  std::vector<std::string> command;
  std::vector<std::string> environment;
  // For descendants that have lost their variables.
  JobEnvironment membership;
  // These may print to the caller's standard error. The first runs now and then while the command
  // does, and must return soon. The supervisor waits for the second.
  std::function<void()> while_running;
  std::function<void()> on_command_end;
};

// Starts the command with the signal state that this program inherited, reports on it to the
// supervisor, and ends this process when no descendant is left. Returns only if it cannot start a
// process. A command that cannot be run gets a line on standard error, and the exit code 127 if it
// was not found, else 126.
//
// A signal to the holder goes on to the command, or after its end to the processes that it left.
// If the supervisor is killed, the holder kills the command.
// Threads: the main one.
absl::Status HoldJob(UniqueFd supervisor, HeldCommand held);

}  // namespace mb::cli
