#pragma once

#include "absl/status/status.h"
#include "membroker/base.hpp"

// Turns the exceptions of the public client library into the absl::Status that commands return.
namespace mb::cli {

// Keeps apart only the errors that have an exit code of their own (see main.cc).
constexpr absl::StatusCode StatusCodeOf(membroker_status code) {
  switch (code) {
    case MEMBROKER_ERROR_INVALID_ARGUMENT:
      return absl::StatusCode::kInvalidArgument;
    case MEMBROKER_ERROR_OUT_OF_MEMORY:
      return absl::StatusCode::kResourceExhausted;
    case MEMBROKER_ERROR_NO_DAEMON:
      return absl::StatusCode::kUnavailable;
    case MEMBROKER_ERROR_NOT_FOUND:
      return absl::StatusCode::kNotFound;
    default:
      return absl::StatusCode::kInternal;
  }
}

// Runs `body`, and returns its status. If it throws a membroker::Error, returns that as a status.
template <typename Body>
absl::Status CatchLibraryErrors(Body body) {
  try {
    return body();
  } catch (const membroker::Error& error) {
    return {StatusCodeOf(error.code()), error.what()};
  }
}

}  // namespace mb::cli
