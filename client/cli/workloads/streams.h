#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "membroker/client.hpp"

// Creates the streams on which `membroker replay` allocates.
namespace mb::cli {

// A stream whose handle is get(). The last copy destroys the stream.
using OwnedStream = std::shared_ptr<void>;

// Creates `count` streams for `device`. On a GPU they are CUDA streams. On the host backend they
// are only distinct addresses, which serve as labels.
absl::StatusOr<std::vector<OwnedStream>> CreateStreams(const membroker::Client& client, int device,
                                                       uint32_t count);

}  // namespace mb::cli
