#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "client/connection/connection.h"
#include "client/connection/interrupt.h"
#include "common/status_macros.h"
#include "membroker/v1/broker.pb.h"
#include "proto/convert.h"

namespace mb::connection {

// An id that no other request of this process has, even before an exec.
uint64_t NewRequestId();

// One client as the daemon knows it. Destroying it detaches. Thread-safe.
class Attachment {
 public:
  // Adds the process's image id and a request id.
  static absl::StatusOr<std::shared_ptr<Attachment>> Create(std::shared_ptr<Connection> connection,
                                                            v1::AttachRequest request);
  Attachment(std::shared_ptr<Connection> connection, v1::AttachResponse facts)
      : connection_(std::move(connection)), facts_(std::move(facts)) {}
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment();

  const v1::AttachResponse& facts() const { return facts_; }
  const std::shared_ptr<Connection>& connection() const { return connection_; }

  // Adds the client's id and, if the request has room for one, a new request id.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Call(Request request) {
    MB_RETURN_IF_ERROR(SendBacklog());
    Address(request);
    Response response;
    MB_RETURN_IF_ERROR(connection_->Call(request, response));
    return response;
  }

  // For a request that gives something back: if the daemon cannot be reached, that is an error, but
  // the request is sent again before the next call. An exiting process sends nothing: its death
  // gives everything back, and a daemon that is stopped must not hold it up.
  template <typename Response, typename Request>
  absl::Status GiveBack(Request request) {
    Address(request);
    return Deliver([this, request] {
      Response response;
      return connection_->Call(request, response);
    });
  }

  // A request that may wait until `deadline`, and brings its own id. Before each send, `set_wait`
  // gets the milliseconds that are left. If the reply stays lost or the wait is interrupted, `undo`
  // runs.
  template <typename Response, typename Request, typename SetWait, typename GiveUp>
  absl::StatusOr<Response> Await(Request& request, Instant deadline, SetWait set_wait,
                                 GiveUp undo) {
    MB_RETURN_IF_ERROR(SendBacklog());
    request.set_client_id(facts_.client_id());
    const auto refresh = [&] { set_wait(MillisUntil(deadline)); };
    refresh();
    Response response;
    const absl::Status status = [&] {
      const Interruptible waiting;
      return connection_->Call(request, response, deadline, refresh);
    }();
    if (ReplyLost(status) || absl::IsCancelled(status)) undo();
    if (!status.ok()) return status;
    return response;
  }

  // Await for Allocate or Reserve.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Charge(Request request, Instant deadline) {
    return Await<Response>(
        request, deadline, [&](uint64_t left) { request.mutable_attempt()->set_wait_ms(left); },
        [&] { Undo(request.request_id()); });
  }

 private:
  using Send = std::function<absl::Status()>;

  template <typename Request>
  void Address(Request& request) const {
    request.set_client_id(facts_.client_id());
    if constexpr (requires { request.request_id(); }) request.set_request_id(NewRequestId());
  }

  static uint64_t MillisUntil(Instant deadline);
  void Undo(uint64_t request_id);
  absl::Status Deliver(Send send);
  absl::Status SendBacklog();

  const std::shared_ptr<Connection> connection_;
  const v1::AttachResponse facts_;
  std::mutex backlog_mutex_;
  std::deque<Send> backlog_;
};

}  // namespace mb::connection
