#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// Macros that return from the calling function if an absl::Status or absl::StatusOr is an error.
#define MB_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status mb_status = (expression); !mb_status.ok()) return mb_status; \
  } while (false)

#define MB_JOIN_EXPANDED(a, b) a##b
#define MB_JOIN(a, b) MB_JOIN_EXPANDED(a, b)

// MB_ASSIGN_OR_RETURN(UniqueFd file, Open(path));
// NOLINTBEGIN(bugprone-macro-parentheses): the target may be a declaration.
#define MB_ASSIGN_OR_RETURN(target, expression)                                         \
  auto MB_JOIN(mb_result, __LINE__) = (expression);                                     \
  if (!MB_JOIN(mb_result, __LINE__).ok()) return MB_JOIN(mb_result, __LINE__).status(); \
  target = *std::move(MB_JOIN(mb_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
