#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace mb::server {

// Measures the decompressed size of one gRPC call's messages, so that CallMeter can refuse a
// decompression bomb. gRPC 1.51 decompresses a whole message before it looks at the size, and 4 MiB
// can become 4 GiB.
class DecompressionMeter {
 public:
  // Called for every few KiB of output. An error from it stops the measuring.
  using Count = absl::FunctionRef<absl::Status(uint64_t bytes)>;

  // Takes the call's next bytes, and measures each compressed message that they complete.
  absl::Status Read(std::string_view bytes, Count count);

 private:
  std::string prefix_;  // As much of the present message's five-byte prefix as has come.
  uint32_t remaining_ = 0;
  std::string compressed_;  // Kept until it is whole, since zlib's state would take 40 KiB a call.
};

}  // namespace mb::server
