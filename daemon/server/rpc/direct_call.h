#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "daemon/server/rpc/call.h"

namespace mb::server {

// A unary call that came as one packet, a DirectRequest, on the descriptor socket. That is faster
// than gRPC, and reaches the same handlers.
// Threads: only the event loop's.
class DirectCall final : public Call, public std::enable_shared_from_this<DirectCall> {
 public:
  // Gets the serialised DirectResponse, once, unless the call is abandoned first.
  using Respond = std::function<void(std::string packet)>;

  DirectCall(core::ProcessId process, Respond respond)
      : identity_{.peer = {.process = process}}, respond_(std::move(respond)) {}

  // Hands the call to its handler. Returns false, and does nothing, unless `packet` is a call.
  bool Start(std::string_view packet, const Routes& routes);
  // The caller has gone.
  void Abandon();

  // The identity has only the process, which is all that the direct methods need.
  const Identity& identity() const override { return identity_; }
  bool Send(const Message& message) override;
  void Finish(const absl::Status& status) override;
  size_t backlog() const override { return 0; }
  void OnAbandoned(std::function<void()> callback) override;
  void OnDrained(std::function<void()> /*callback*/) override {}

 private:
  absl::Status Dispatch(const std::string& type, const std::string& bytes, const Routes& routes);
  void End(std::string packet);

  const Identity identity_;
  Respond respond_;  // Null once the call has ended.
  std::function<void()> on_abandoned_;
};

}  // namespace mb::server
