#include "client/grpc/session.h"

#include <arpa/inet.h>
#include <nghttp2/nghttp2.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <new>
#include <utility>

namespace mb::grpc {
namespace {

// Before each message: a byte that says whether it is compressed, and its length in four. We offer
// no compression.
constexpr size_t kPrefixBytes = 5;
constexpr size_t kChunkBytes = size_t{32} << 10;
constexpr std::string_view kConnectionClosed = "the connection was closed";

std::string_view TextAt(const uint8_t* bytes, size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

nghttp2_nv Header(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size(), NGHTTP2_NV_FLAG_NONE};
}

// gRPC asks that a malformed escape be kept as it is.
std::string PercentDecode(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    const char* digits = text.data() + at + 1;
    unsigned char byte = 0;
    const bool escape = text[at] == '%' && at + 2 < text.size() &&
                        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escape ? static_cast<char>(byte) : text[at];
    if (escape) at += 2;
  }
  return decoded;
}

}  // namespace

std::string MethodPath(std::string_view service, std::string_view request_type) {
  const size_t name = request_type.rfind('.') + 1;
  request_type.remove_suffix(std::strlen("Request"));
  return std::string("/")
      .append(request_type, 0, name)
      .append(service)
      .append("/")
      .append(request_type, name);
}

// What nghttp2 calls. Frames of a call that has ended or been forgotten are ignored.
struct Session::Callbacks {
  template <typename Work>
  static int WithCall(void* session, CallId id, Work work) noexcept {
    auto& self = *static_cast<Session*>(session);
    const auto found = self.calls_.find(id);
    try {
      if (found != self.calls_.end() && !found->second.outcome) work(self, found->second);
      return 0;
    } catch (const std::bad_alloc&) {
      return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
  }

  static ssize_t ReadRequest(nghttp2_session* /*http2*/, CallId id, uint8_t* buffer, size_t size,
                             uint32_t* flags, nghttp2_data_source* /*source*/, void* session) {
    ssize_t copied = NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    WithCall(session, id, [&](Session& /*self*/, Call& call) {
      const size_t count =
          call.request.copy(reinterpret_cast<char*>(buffer), size, call.request_sent);
      call.request_sent += count;
      if (call.request_sent == call.request.size()) *flags |= NGHTTP2_DATA_FLAG_EOF;
      copied = static_cast<ssize_t>(count);
    });
    return copied;
  }

  static int OnHeader(nghttp2_session* /*http2*/, const nghttp2_frame* frame, const uint8_t* name,
                      size_t name_size, const uint8_t* value, size_t value_size, uint8_t /*flags*/,
                      void* session) {
    return WithCall(session, frame->hd.stream_id, [&](Session& /*self*/, Call& call) {
      const std::string_view text = TextAt(value, value_size);
      if (TextAt(name, name_size) == "grpc-message") call.detail = PercentDecode(text);
      if (TextAt(name, name_size) == "grpc-status") {
        call.code = static_cast<int>(absl::StatusCode::kUnknown);
        std::from_chars(text.data(), text.data() + text.size(), *call.code);
      }
    });
  }

  static int OnData(nghttp2_session* http2, uint8_t /*flags*/, CallId id, const uint8_t* data,
                    size_t size, void* session) {
    // So that a call whose messages lie untaken does not hold up the others.
    nghttp2_session_consume_connection(http2, size);
    return WithCall(session, id, [&](Session& self, Call& call) {
      call.partial += TextAt(data, size);
      std::string_view rest = call.partial;
      while (rest.size() >= kPrefixBytes) {
        uint32_t length = 0;
        std::memcpy(&length, rest.data() + 1, sizeof length);
        if (rest.size() - kPrefixBytes < ntohl(length)) break;
        call.messages.emplace_back(rest.substr(kPrefixBytes, ntohl(length)));
        rest.remove_prefix(kPrefixBytes + ntohl(length));
      }
      call.partial.erase(0, call.partial.size() - rest.size());
      call.unacknowledged += size;
      self.Acknowledge(id, call);
    });
  }

  static int OnFrame(nghttp2_session* http2, const nghttp2_frame* frame, void* session) {
    const bool has_end_flag = frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA;
    if (!has_end_flag || (frame->hd.flags & NGHTTP2_FLAG_END_STREAM) == 0) return 0;
    return WithCall(session, frame->hd.stream_id, [&](Session& /*self*/, Call& call) {
      call.outcome = call.code
                         ? absl::Status(static_cast<absl::StatusCode>(*call.code), call.detail)
                         : absl::UnknownError("the answer is not gRPC's");
      // The server has refused the request without reading all of it.
      if (call.request_sent < call.request.size()) {
        nghttp2_submit_rst_stream(http2, NGHTTP2_FLAG_NONE, frame->hd.stream_id, NGHTTP2_CANCEL);
      }
    });
  }

  static int OnStreamClosed(nghttp2_session* /*http2*/, CallId id, uint32_t error, void* session) {
    return WithCall(session, id, [&](Session& /*self*/, Call& call) {
      call.outcome = absl::UnavailableError(std::string("the call was reset with ") +
                                            nghttp2_http2_strerror(error));
    });
  }
};

Session::Session(UniqueFd socket) : socket_(std::move(socket)) {
  nghttp2_session_callbacks* callbacks = nullptr;
  nghttp2_option* options = nullptr;
  if (nghttp2_session_callbacks_new(&callbacks) == 0 && nghttp2_option_new(&options) == 0) {
    nghttp2_session_callbacks_set_on_header_callback(callbacks, Callbacks::OnHeader);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, Callbacks::OnData);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, Callbacks::OnFrame);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, Callbacks::OnStreamClosed);
    nghttp2_option_set_no_auto_window_update(options, 1);
    if (nghttp2_session_client_new2(&http2_, callbacks, this, options) != 0) http2_ = nullptr;
  }
  nghttp2_option_del(options);
  nghttp2_session_callbacks_del(callbacks);
  if (http2_ == nullptr) throw std::bad_alloc();
  const nghttp2_settings_entry no_push{NGHTTP2_SETTINGS_ENABLE_PUSH, 0};
  nghttp2_submit_settings(http2_, NGHTTP2_FLAG_NONE, &no_push, 1);
}

Session::~Session() { nghttp2_session_del(http2_); }

Session::CallId Session::Start(std::string_view method, std::string_view request) {
  Call call{.request = std::string(kPrefixBytes, '\0').append(request)};
  const uint32_t length = htonl(request.size());
  std::memcpy(&call.request[1], &length, sizeof length);
  const std::array headers = {Header(":method", "POST"),
                              Header(":scheme", "http"),
                              Header(":path", method),
                              Header(":authority", "localhost"),
                              Header("content-type", "application/grpc"),
                              Header("te", "trailers")};
  const nghttp2_data_provider body{.read_callback = Callbacks::ReadRequest};
  CallId id = closed_ ? 0
                      : nghttp2_submit_request(http2_, nullptr, headers.data(), headers.size(),
                                               &body, nullptr);
  // A connection has a limited number of ids, so the owner must make a new one.
  if (id < 0) Close(nghttp2_strerror(id));
  if (id <= 0) {
    id = --last_unstarted_;
    call.outcome = absl::UnavailableError(std::string(kConnectionClosed));
  }
  calls_.emplace(id, std::move(call));
  return id;
}

std::optional<std::string> Session::TakeMessage(CallId id) {
  Call& call = calls_.at(id);
  if (call.messages.empty()) return std::nullopt;
  std::string message = std::move(call.messages.front());
  call.messages.pop_front();
  Acknowledge(id, call);
  return message;
}

void Session::Acknowledge(CallId id, Call& call) {
  if (!call.messages.empty() || call.outcome) return;
  nghttp2_session_consume_stream(http2_, id, std::exchange(call.unacknowledged, 0));
}

std::optional<absl::Status> Session::Outcome(CallId id) const {
  const Call& call = calls_.at(id);
  return call.messages.empty() ? call.outcome : std::nullopt;
}

void Session::Forget(CallId id) {
  if (!calls_.at(id).outcome) {
    nghttp2_submit_rst_stream(http2_, NGHTTP2_FLAG_NONE, id, NGHTTP2_CANCEL);
  }
  calls_.erase(id);
}

void Session::Receive() {
  if (closed_) return;
  std::array<uint8_t, kChunkBytes> buffer;
  const ssize_t size = recv(fd(), buffer.data(), buffer.size(), 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (size <= 0) return Close(kConnectionClosed);
  const ssize_t used = nghttp2_session_mem_recv(http2_, buffer.data(), size);
  if (used < 0) Close(nghttp2_strerror(static_cast<int>(used)));
}

void Session::Send() {
  while (!closed_) {
    // Frames go out together, so that the server wakes once for a request.
    for (ssize_t size = 1; size > 0 && unsent_.size() < kChunkBytes;) {
      const uint8_t* frames = nullptr;
      size = nghttp2_session_mem_send(http2_, &frames);
      if (size < 0) return Close(nghttp2_strerror(static_cast<int>(size)));
      unsent_ += TextAt(frames, size);
    }
    if (unsent_.empty()) break;
    const ssize_t sent = send(fd(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return;
    // A server that has hung up may have answered first, which Receive finds before the end.
    if (sent < 0 && errno != EPIPE) return Close(std::strerror(errno));
    unsent_.erase(0, sent < 0 ? unsent_.size() : sent);
  }
  if (!closed_ && nghttp2_session_want_read(http2_) == 0) Close(kConnectionClosed);
}

void Session::Close(std::string_view why) {
  closed_ = true;
  unsent_.clear();
  shutdown(fd(), SHUT_RDWR);
  for (auto& [id, call] : calls_) {
    if (!call.outcome) call.outcome = absl::UnavailableError(std::string(why));
  }
}

}  // namespace mb::grpc
