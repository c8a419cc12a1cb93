#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/os/unique_fd.h"
#include "daemon/server/rpc/call.h"

namespace mb::server {

// A unary call that came as one packet, a DirectRequest, on the descriptor socket. That is faster
// than gRPC, and reaches the same handlers.
// Threads: only the event loop's.
class DirectCall final : public Call, public std::enable_shared_from_this<DirectCall> {
 public:
  // Gets the serialised DirectResponse, once, unless the call is abandoned first. If `file` is
  // open, it holds the response and must be attached to the packet.
  using Respond = std::function<void(std::string packet, UniqueFd file)>;

  DirectCall(std::shared_ptr<const Identity> identity, Respond respond)
      : identity_(std::move(identity)), respond_(std::move(respond)) {}

  // Hands the call to its handler. Returns false, and does nothing, unless `packet` is a call.
  bool Start(std::string_view packet, const Routes& routes);
  // The caller has gone.
  void Abandon();

  const Identity& identity() const override { return *identity_; }
  bool Send(const Message& message) override;
  void Finish(const absl::Status& status) override;
  size_t backlog() const override { return 0; }
  void OnAbandoned(std::function<void()> callback) override;
  void OnDrained(std::function<void()> /*callback*/) override {}

 private:
  absl::Status Dispatch(const std::string& type, const std::string& bytes, const Routes& routes);
  bool SendInFile(const Message& message);
  void End(std::string packet, UniqueFd file = {});

  const std::shared_ptr<const Identity> identity_;
  bool is_status_ = false;
  Respond respond_;  // Null once the call has ended.
  std::function<void()> on_abandoned_;
};

}  // namespace mb::server
