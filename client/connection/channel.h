#pragma once

#include <google/protobuf/message_lite.h>

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "common/base/clock.h"
#include "common/os/unique_fd.h"

namespace grpc {
class Channel;
}  // namespace grpc

// gRPC calls to the daemon over one connected socket. The rest of the library uses no gRPC types.
namespace mb::connection {

using Message = google::protobuf::MessageLite;

// The error that a call ended with, from its gRPC status code.
absl::Status DaemonError(uint32_t code, const std::string& message);

// What to do with the replies of a streaming call. Both functions run on the process's one stream
// thread, so neither may block.
struct StreamHandlers {
  // Gets a serialised message. After `false`, the next one is read only once Resume is called.
  std::function<bool(const std::string&)> on_message;
  // The last call. The status is never OK.
  std::function<void(absl::Status)> on_end;
};

// A call that streams replies. It keeps itself alive until it has ended. Thread-safe.
class ReplyStream {
 public:
  virtual ~ReplyStream() = default;
  virtual void Resume() = 0;
  virtual void Cancel() = 0;
};

// Calls the Broker and SharedBuffers services. The type of a request names its method: a
// FreeRequest goes to Free. Once the socket has closed, every call is Unavailable. Thread-safe.
class Channel {
 public:
  // `socket` must be non-blocking.
  explicit Channel(UniqueFd socket);

  // A unary call. It returns Cancelled only if the thread's interrupt check gave the call up.
  absl::Status Call(const Message& request, Message& response, Instant deadline) const;
  // Starts a streaming call.
  std::shared_ptr<ReplyStream> Open(const Message& request, StreamHandlers handlers) const;

 private:
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace mb::connection
