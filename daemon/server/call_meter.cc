#include "daemon/server/call_meter.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/status_macros.h"

// The numbers and layouts are those of RFC 9113 (HTTP/2) and RFC 7541 (HPACK).
namespace mb::server {
namespace {

constexpr size_t kPrefaceBytes = 24;
constexpr size_t kFrameHeaderBytes = 9;
constexpr uint8_t kDataFrame = 0;
constexpr uint8_t kHeadersFrame = 1;
constexpr uint8_t kResetFrame = 3;
constexpr uint8_t kContinuationFrame = 9;
constexpr uint8_t kEndStream = 1;
constexpr uint8_t kEndHeaders = 4;
constexpr uint32_t kNoError = 0;
constexpr uint32_t kCancelError = 8;

constexpr uint64_t kMaxHeaderBlock = 64 << 10;
// gRPC's own check, which allows exactly kMaxRequestBytes, refuses what falls in between.
constexpr uint64_t kMaxCallBytes = kMaxRequestBytes + (16 << 10);
// What a call's own lease covers, so that small calls go on when large ones have used up the rest.
constexpr uint64_t kFreeCallBytes = 4 << 10;

std::string BigEndian(uint32_t value, int bytes) {
  std::string text;
  while (bytes-- > 0) text += static_cast<char>(value >> (8 * bytes));
  return text;
}

uint32_t FromBigEndian(std::string_view bytes) {
  uint32_t value = 0;
  for (const unsigned char byte : bytes) value = value << 8 | byte;
  return value;
}

std::string MakeFrame(uint8_t type, uint8_t flags, uint32_t stream, const std::string& payload) {
  return BigEndian(payload.size(), 3) + BigEndian(type, 1) + BigEndian(flags, 1) +
         BigEndian(stream, 4) + payload;
}

std::string HpackText(const std::string& text) {
  constexpr size_t kShort = 127;
  std::string out = BigEndian(std::min(text.size(), kShort), 1);
  if (text.size() >= kShort) {
    size_t rest = text.size() - kShort;
    for (; rest > kShort; rest >>= 7) out += BigEndian(rest | 0x80, 1);
    out += BigEndian(rest, 1);
  }
  return out + text;
}

// A literal that is not indexed leaves the tables of the connection's two ends in step.
std::string HpackField(const std::string& name, const std::string& value) {
  return '\0' + HpackText(name) + HpackText(value);
}

}  // namespace

CallMeter::CallMeter(std::shared_ptr<Allotment> allotment, Linger linger)
    : allotment_(std::move(allotment)), linger_(std::move(linger)) {
  inward_.remaining = kPrefaceBytes;
}

void CallMeter::Flow::Pass(std::string_view bytes,
                           const std::function<void(const Frame&)>& on_frame) {
  while (!bytes.empty()) {
    const size_t wanted = remaining > 0 ? remaining : kFrameHeaderBytes - header.size();
    const std::string_view part = bytes.substr(0, wanted);
    bytes.remove_prefix(part.size());
    if (remaining > 0) {
      out += part;
      remaining -= part.size();
    } else if (header += part; header.size() == kFrameHeaderBytes) {
      const Frame frame{FromBigEndian(header.substr(0, 3)), static_cast<uint8_t>(header[3]),
                        static_cast<uint8_t>(header[4]),
                        FromBigEndian(header.substr(5)) & 0x7fffffff};
      const bool in_block = frame.type == kHeadersFrame || frame.type == kContinuationFrame;
      // A stream cannot be reset before the headers that open it.
      if (in_block) closed = true;
      on_frame(frame);
      out += std::exchange(header, {});
      remaining = frame.length;
      closed = in_block && (frame.flags & kEndHeaders) == 0;
    }
    Insert("");
  }
}

void CallMeter::Flow::Insert(const std::string& frames) {
  waiting += frames;
  if (remaining == 0 && !closed) out += std::exchange(waiting, {});
}

bool CallMeter::FromClient(std::string_view bytes) {
  bool sound = true;
  inward_.Pass(bytes, [&](const Frame& frame) {
    if (frame.type == kHeadersFrame) block_bytes_ = 0;
    if (frame.type == kHeadersFrame || frame.type == kContinuationFrame) {
      block_bytes_ += kFrameHeaderBytes + frame.length;
    }
    sound = sound && block_bytes_ <= kMaxHeaderBlock;
    OnClientFrame(frame);
  });
  return sound;
}

void CallMeter::FromServer(std::string_view bytes) {
  outward_.Pass(bytes, [this](const Frame& frame) {
    const bool may_end = frame.type == kHeadersFrame || frame.type == kDataFrame;
    if (frame.type == kResetFrame || (may_end && (frame.flags & kEndStream) != 0)) {
      calls_.erase(frame.stream);
    }
  });
}

void CallMeter::OnClosed() {
  std::vector<Lease> leases;
  for (const auto& [stream, call] : std::exchange(calls_, {})) {
    leases.insert(leases.end(), call.leases.begin(), call.leases.end());
  }
  if (!leases.empty()) linger_(std::move(leases));
}

void CallMeter::OnClientFrame(const Frame& frame) {
  if (frame.type == kHeadersFrame && frame.stream > last_stream_) {
    last_stream_ = frame.stream;
    calls_.try_emplace(frame.stream);
  }
  const auto call = calls_.find(frame.stream);
  if (call == calls_.end()) return;
  if (frame.type == kResetFrame) {
    linger_(std::move(calls_.extract(call).mapped().leases));
  } else if (const absl::Status status = Count(call->second, frame); !status.ok()) {
    calls_.erase(call);
    Refuse(frame.stream, status);
  }
}

absl::Status CallMeter::Count(OpenCall& call, const Frame& frame) {
  if (call.leases.empty()) {
    MB_ASSIGN_OR_RETURN(call.leases.emplace_back(), allotment_->Take(Resource::kCalls));
    call.leased = kFreeCallBytes;
  }
  // The others, such as a stream's window updates, leave nothing behind.
  if (frame.type != kDataFrame && frame.type != kHeadersFrame && frame.type != kContinuationFrame) {
    return absl::OkStatus();
  }
  call.bytes += frame.length;
  if (call.bytes > kMaxCallBytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the request is larger than the limit of %d bytes; split it up", kMaxRequestBytes));
  }
  if (call.bytes <= call.leased) return absl::OkStatus();
  const uint64_t more = std::max(call.bytes - call.leased, kFreeCallBytes);
  MB_ASSIGN_OR_RETURN(call.leases.emplace_back(), allotment_->Take(Resource::kRequestBytes, more));
  call.leased += more;
  return absl::OkStatus();
}

// The reset reaches gRPC before the rest of the request, so the call never takes effect.
void CallMeter::Refuse(uint32_t stream, const absl::Status& why) {
  inward_.Insert(MakeFrame(kResetFrame, 0, stream, BigEndian(kCancelError, 4)));
  const std::string fields = HpackField(":status", "200") +
                             HpackField("content-type", "application/grpc") +
                             HpackField("grpc-status", std::to_string(why.raw_code())) +
                             HpackField("grpc-message", std::string(why.message()));
  outward_.Insert(MakeFrame(kHeadersFrame, kEndStream | kEndHeaders, stream, fields) +
                  MakeFrame(kResetFrame, 0, stream, BigEndian(kNoError, 4)));
}

}  // namespace mb::server
