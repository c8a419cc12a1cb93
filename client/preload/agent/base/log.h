#pragma once

#include <string>

#include "absl/strings/str_format.h"

// The lines that the agent writes to the program's stderr.
namespace mb::preload {

// Writes "membroker: `line`" to stderr in one piece.
void PrintLine(const std::string& line);

// Whether the environment variable is set to something other than "" and "0".
bool IsEnvFlagSet(const char* variable);

// Whether MEMBROKER_DEBUG is set.
bool Debugging();
// PrintLine, with the time and the pid in front.
void PrintTimedLine(const std::string& line);

// Formats and prints a timed line, but only with MEMBROKER_DEBUG.
template <typename... Arguments>
void Debug(const absl::FormatSpec<Arguments...>& format, const Arguments&... arguments) {
  if (Debugging()) PrintTimedLine(absl::StrFormat(format, arguments...));
}

}  // namespace mb::preload
