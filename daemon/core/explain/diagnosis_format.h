#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/core/explain/diagnosis.h"

// Puts a Diagnosis, which says why a request waits or was refused, into words for people.
namespace mb::core {

// One line, for the error that the refused client gets.
std::string FormatRefusal(const Diagnosis& refusal);

// One line, for a client that tells its user what it is waiting for.
std::string FormatWait(const Diagnosis& wait);

// Several lines, for `membroker why`. A `viewer` sees the commands of only their own processes.
// Without a viewer, all commands are shown.
std::vector<std::string> FormatExplanation(const Diagnosis& diagnosis, Instant now,
                                           std::optional<uint32_t> viewer);

}  // namespace mb::core
