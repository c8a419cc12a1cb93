#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

// What it takes to start another program.
namespace mb::cli {

// This program's absolute path.
absl::StatusOr<std::string> OwnProgramPath();

// The membrokerd beside `program`, else the bare name, to look up on $PATH.
std::string DaemonBeside(const std::string& program);

// This process's environment as NAME=VALUE, with `set` and without `unset`.
std::vector<std::string> EnvironmentWith(const std::map<std::string, std::string>& set,
                                         const std::set<std::string>& unset = {});

// The null-terminated list that exec takes. It points into `words`.
std::vector<char*> ToExecArray(std::vector<std::string>& words);

}  // namespace mb::cli
