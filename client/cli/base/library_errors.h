#pragma once

#include "absl/status/status.h"
#include "membroker/base.hpp"

namespace mb::cli {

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

// Runs `body`, which uses the public library, and returns its status or what it threw.
template <typename Body>
absl::Status CatchLibraryErrors(Body body) {
  try {
    return body();
  } catch (const membroker::Error& error) {
    return {StatusCodeOf(error.code()), error.what()};
  }
}

}  // namespace mb::cli
