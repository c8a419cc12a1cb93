#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "google/protobuf/descriptor.h"

namespace mb::server {

// Refuses a request of `size` bytes that would take too much time or memory to parse. It asks for
// the bytes themselves only if there are many.
absl::Status CheckRequestSize(const google::protobuf::MethodDescriptor& method, size_t size,
                              absl::FunctionRef<std::string()> bytes);

}  // namespace mb::server
