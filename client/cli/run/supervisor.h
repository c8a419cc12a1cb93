#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

// Runs the command of `membroker run` as a child, so that signals, job control and the exit status
// work as if the shell had started it directly. This changes the signal handlers of the whole
// process.
// Threads: the main one.
namespace mb::cli {

// Saves which signals were blocked or ignored when this process started. Call it first in main.
void SaveInheritedSignals();

// Starts `command` with `environment` and the saved signal state, and returns its wait status.
// Meanwhile this process forwards signals to the command, and stops when job control stops the
// command. A command that cannot be run gets a line on standard error, and the exit code 127 if it
// was not found, else 126.
absl::StatusOr<int> Supervise(std::vector<std::string> command,
                              std::vector<std::string> environment);

// Ends this process with the exit code, or by the signal, that `wait_status` has.
[[noreturn]] void ExitLike(int wait_status);

}  // namespace mb::cli
