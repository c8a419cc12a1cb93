#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/grpc/session.h"
#include "common/base/clock.h"

namespace mb::cli {

// One gRPC call, for which the calling thread itself reads and writes the socket.
// Ownership: borrows the session. Destroying it cancels the call.
class BlockingCall {
 public:
  BlockingCall(grpc::Session& session, std::string_view method, std::string_view request)
      : session_(session), id_(session.Start(method, request)) {}
  BlockingCall(const BlockingCall&) = delete;
  BlockingCall& operator=(const BlockingCall&) = delete;
  ~BlockingCall();

  // The next message, nothing if the call has ended well, or else its error. After `timeout` it
  // returns DeadlineExceeded, and the call goes on.
  absl::StatusOr<std::optional<std::string>> Next(Duration timeout);

 private:
  grpc::Session& session_;
  const grpc::Session::CallId id_;
};

}  // namespace mb::cli
