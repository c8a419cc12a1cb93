#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "membroker/client.hpp"

namespace mb::cli {

// The handle is the pointer's value; the last copy destroys the stream.
using OwnedStream = std::shared_ptr<void>;

// New streams of a client's device: the driver's on a GPU, and distinct labels on the host backend.
absl::StatusOr<std::vector<OwnedStream>> CreateStreams(const membroker::Client& client, int device,
                                                       uint32_t count);

}  // namespace mb::cli
