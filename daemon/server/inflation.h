#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace mb::server {

// Measures what the compressed messages of one gRPC call inflate to. gRPC 1.51 inflates a message
// whole before it looks at the size, and 4 MiB can become 4 GiB.
class Inflation {
 public:
  // Is told of each few KiB, and stops the measuring with an error.
  using Count = absl::FunctionRef<absl::Status(uint64_t bytes)>;

  // Takes the call's next bytes, and measures each compressed message that they complete.
  absl::Status Read(std::string_view bytes, Count count);

 private:
  std::string prefix_;  // As much of the present message's as has come.
  uint32_t remaining_ = 0;
  std::string compressed_;  // Kept until it is whole, since zlib's state would take 40 KiB a call.
};

}  // namespace mb::server
