#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace mb::core {

// Prints `fault` and aborts, in every build. It is for a bug that has made the core's accounts
// wrong. Going on could hand out memory twice, whereas the next daemon restores from the journal,
// which does not have the event that went wrong.
[[noreturn, gnu::cold]] inline void AbortOnBrokenInvariant(const std::string& fault) {
  std::fprintf(stderr, "membrokerd: internal error: %s\n", fault.c_str());
  std::abort();
}

}  // namespace mb::core
