#include "daemon/server/rpc/request_size.h"

#include "absl/strings/str_format.h"
#include "daemon/server/rpc/call_meter.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"

namespace mb::server {
namespace {

// An empty nested message takes two bytes on the wire, and a hundred times that once it is parsed.
constexpr size_t kMaxNestedMessages = 65536;

size_t RequestLimit(const std::string& method) {
  if (method == "SealShared" || method == "Free") return kMaxRequestBytes;
  return method == "Report" ? (1 << 20) + 64 : 256 << 10;
}

// It stops at the limit, or at malformed input, which is the parser's to report. No request holds
// its own type, so the recursion is shallow.
void CountNested(google::protobuf::io::CodedInputStream& input,
                 const google::protobuf::Descriptor& type, size_t& count) {
  using Format = google::protobuf::internal::WireFormatLite;
  for (uint32_t tag = 0; count <= kMaxNestedMessages && (tag = input.ReadTag()) != 0;) {
    const auto* field = type.FindFieldByNumber(Format::GetTagFieldNumber(tag));
    if (field == nullptr || field->message_type() == nullptr ||
        Format::GetTagWireType(tag) != Format::WIRETYPE_LENGTH_DELIMITED) {
      if (!Format::SkipField(&input, tag)) return;
      continue;
    }
    ++count;
    const auto outer = input.ReadLengthAndPushLimit();
    CountNested(input, *field->message_type(), count);
    input.PopLimit(outer);
  }
}

}  // namespace

absl::Status CheckRequestSize(const google::protobuf::MethodDescriptor& method, size_t size,
                              absl::FunctionRef<std::string()> bytes) {
  if (const size_t most = RequestLimit(method.name()); size > most) {
    return absl::OutOfRangeError(
        absl::StrFormat("the request takes %d bytes, and the limit for %s is %d; send less", size,
                        method.name(), most));
  }
  if (size <= 2 * kMaxNestedMessages) return absl::OkStatus();
  const std::string request = bytes();
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(request.data()),
                                               static_cast<int>(request.size()));
  size_t count = 0;
  CountNested(input, *method.input_type(), count);
  if (count <= kMaxNestedMessages) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrFormat("the request has more than %d tensors, members or other parts; list fewer",
                      kMaxNestedMessages));
}

}  // namespace mb::server
