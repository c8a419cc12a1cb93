#pragma once

#include "absl/status/status.h"

// The command line of the `membroker` program: which commands and options exist, and which function
// of base/commands.h each one calls.
namespace mb::cli {

// Parses the arguments and runs the command that they name, or prints the help or the version. Bad
// usage gives InvalidArgument.
absl::Status RunCommandLine(int argc, const char* const* argv);

}  // namespace mb::cli
