#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "common/os/unique_fd.h"

// Reads about other processes in /proc.
namespace mb {

struct ProcessInfo {
  pid_t pid = 0;
  pid_t parent = 0;      // Zero if the process has none, has gone or is hidden.
  std::string name;      // As `ps -o comm` shows it.
  bool stopped = false;  // By a signal, as after Ctrl-Z, or by a debugger.
};

ProcessInfo ReadProcess(pid_t pid);

// The children of `parent`, with those that have ended but have not been waited for.
std::vector<ProcessInfo> ListChildren(pid_t parent);

// A pidfd, which is readable once the process has ended. Empty, with errno set, on a failure.
UniqueFd OpenProcess(pid_t pid);

// All of the file /proc/PID/NAME. Empty if it cannot be read.
std::string ReadProcessFile(pid_t pid, const char* name);

// NVIDIA's driver names processes by their pids in the kernel's first namespace.
bool InFirstPidNamespace();

}  // namespace mb
