#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

// Runs a command as if this process were not in between. The state is the process's.
// Threads: the main one.
namespace mb::cli {

// Notes which signals this process was started with blocked or ignored. Call it first of all.
void SaveInheritedSignals();

// Starts `command` with those signals and `environment`, and returns its wait status. Meanwhile it
// passes signals on, and stops when the command does for job control. A command that cannot be run
// gets a line on standard error, and the exit code 127 if it was not found, else 126.
absl::StatusOr<int> Supervise(std::vector<std::string> command,
                              std::vector<std::string> environment);

// Exits with the same code, or dies of the same signal.
[[noreturn]] void ExitLike(int wait_status);

}  // namespace mb::cli
