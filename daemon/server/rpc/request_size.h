#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "google/protobuf/descriptor.h"

namespace mb::server {

// Refuses a gRPC request of `size` bytes that would take too much time or memory to parse: it is
// above its method's limit, or has too many nested messages. `bytes` returns the request, and is
// called only for a large one.
absl::Status CheckRequestSize(const google::protobuf::MethodDescriptor& method, size_t size,
                              absl::FunctionRef<std::string()> bytes);

}  // namespace mb::server
