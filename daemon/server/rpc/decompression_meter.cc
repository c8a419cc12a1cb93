#include "daemon/server/rpc/decompression_meter.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/base/status_macros.h"

namespace mb::server {
namespace {

// Before each message come a byte that tells whether it is compressed, and four of its length.
constexpr size_t kMessagePrefixBytes = 5;
constexpr int kGzipOrDeflate = MAX_WBITS + 32;

// A damaged message counts as far as it can be read. gRPC gets no further, and reports the damage.
absl::Status Measure(std::string message, DecompressionMeter::Count count) {
  z_stream stream{};
  if (inflateInit2(&stream, kGzipOrDeflate) != Z_OK) {
    return absl::InternalError("zlib could not start; send the request uncompressed");
  }
  const absl::Cleanup end = [&stream] { inflateEnd(&stream); };
  stream.next_in = reinterpret_cast<Bytef*>(message.data());
  stream.avail_in = message.size();
  std::array<Bytef, 16 << 10> scratch;
  uint64_t counted = 0;
  for (int outcome = Z_OK; outcome == Z_OK;) {
    stream.next_out = scratch.data();
    stream.avail_out = scratch.size();
    outcome = inflate(&stream, Z_NO_FLUSH);
    // Input that yields nothing takes time too.
    const uint64_t size = std::max(stream.total_in, stream.total_out);
    MB_RETURN_IF_ERROR(count(size - std::exchange(counted, size)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status DecompressionMeter::Read(std::string_view bytes, Count count) {
  while (!bytes.empty()) {
    if (prefix_.size() < kMessagePrefixBytes) {
      if (!prefix_.empty()) remaining_ = remaining_ << 8 | static_cast<uint8_t>(bytes[0]);
      prefix_ += bytes[0];
      bytes.remove_prefix(1);
    } else {
      const std::string_view part = bytes.substr(0, remaining_);
      if (prefix_[0] != 0) compressed_ += part;
      remaining_ -= part.size();
      bytes.remove_prefix(part.size());
    }
    if (prefix_.size() < kMessagePrefixBytes || remaining_ > 0) continue;
    prefix_.clear();
    if (!compressed_.empty()) MB_RETURN_IF_ERROR(Measure(std::exchange(compressed_, {}), count));
  }
  return absl::OkStatus();
}

}  // namespace mb::server
