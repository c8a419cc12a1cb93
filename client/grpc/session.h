#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "absl/status/status.h"
#include "common/os/unique_fd.h"

struct nghttp2_session;

// The client's side of gRPC's protocol, over nghttp2. The library and the command line use it in
// place of gRPC's own library, which cannot share a process with another copy of itself, and which
// aborts or hangs when it runs out of descriptors or threads.
namespace mb::grpc {

// The path of the method of `service` that takes a `request_type`. Each method of the wire API is
// named after its request: "membroker.v1.FreeRequest" goes to "/membroker.v1.Broker/Free".
std::string MethodPath(std::string_view service, std::string_view request_type);

// The calls on one connected socket. Each sends one message and gets any number back. A Session
// never blocks: its owner polls fd(), and calls Receive and Send.
// Threads: one at a time.
class Session {
 public:
  using CallId = int32_t;

  // `socket` must be non-blocking.
  explicit Session(UniqueFd socket);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // `method` is a MethodPath. Every call must be ended with Forget.
  CallId Start(std::string_view method, std::string_view request);
  // The call's next message, if a whole one has come. While one is left untaken, the server can
  // send only a bounded amount more.
  std::optional<std::string> TakeMessage(CallId id);
  // How the call ended, once it has and all its messages are taken. The codes are gRPC's. A call
  // that the connection's end or a reset cuts short is Unavailable.
  std::optional<absl::Status> Outcome(CallId id) const;
  // Cancels the call, unless it has ended.
  void Forget(CallId id);

  // Reads some of what has arrived. Call it when fd() is readable.
  void Receive();
  // Writes as much as the socket takes. Call it after any of the methods above, and when fd() is
  // writable while wants_write().
  void Send();

  int fd() const { return socket_.get(); }
  bool wants_write() const { return !unsent_.empty(); }
  // The socket has been shut down, and all calls have their outcome.
  bool closed() const { return closed_; }

 private:
  struct Callbacks;
  struct Call {
    std::string request;  // With its length in front.
    size_t request_sent = 0;
    std::string partial;  // The start of the next message.
    std::deque<std::string> messages;
    size_t unacknowledged = 0;  // Bytes that still count against the server's window.
    std::optional<int> code;
    std::string detail;
    std::optional<absl::Status> outcome;
  };

  void Acknowledge(CallId id, Call& call);
  void Close(std::string_view why);

  UniqueFd socket_;
  nghttp2_session* http2_ = nullptr;
  std::unordered_map<CallId, Call> calls_;
  std::string unsent_;
  CallId last_unstarted_ = 0;  // Calls that never began have ids below zero.
  bool closed_ = false;
};

}  // namespace mb::grpc
