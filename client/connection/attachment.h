#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection/connection.h"
#include "client/connection/interrupt.h"
#include "common/base/ids.h"
#include "common/base/status_macros.h"
#include "membroker/v1/broker.pb.h"
#include "proto/convert.h"

namespace mb::connection {

// An id that no other request of this process has, even before an exec.
uint64_t NewRequestId();

// The order of a client's devices is that of its first daemon, which a later one may not share.
// Thread-safe.
class DeviceOrder {
 public:
  void Update(const v1::AttachResponse& first, const v1::AttachResponse& latest);
  // The client's index for one of the present daemon's. Out of range if it has no such device.
  DeviceIndex Own(DeviceIndex daemons) const;

 private:
  mutable std::mutex mutex_;
  std::vector<DeviceIndex> own_;
};

// One client as the daemon knows it. If a daemon turns out not to, it attaches afresh.
// Ownership: destroying it detaches. Threads: any.
class Attachment final : public ReturnWatcher {
 public:
  // Adds the process's image id, its protocols and a request id.
  static absl::StatusOr<std::shared_ptr<Attachment>> Create(std::shared_ptr<Connection> connection,
                                                            v1::AttachRequest request);
  Attachment(std::shared_ptr<Connection> connection, v1::AttachRequest request,
             v1::AttachResponse facts);
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment() override;

  // What the first daemon answered.
  const v1::AttachResponse& facts() const { return facts_; }
  // These two change when the client attaches afresh.
  uint64_t client_id() const { return client_id_; }
  std::string domain() const;
  std::shared_ptr<const DeviceOrder> device_order() const { return order_; }
  DeviceIndex OwnIndex(DeviceIndex daemons) const { return order_->Own(daemons); }
  const std::shared_ptr<Connection>& connection() const { return connection_; }

  // `watcher` hears of each return once the client has been confirmed or attached afresh.
  void Watch(std::weak_ptr<ReturnWatcher> watcher) { watchers_.Add(std::move(watcher)); }

  // Adds the client's id and, if the request has room for one, a new request id.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Call(Request request, const Patience& patience = Patience::Usual()) {
    Address(request);
    return Send<Response>(request, patience);
  }

  // See Connection::Subscribe. Adds the client's id.
  template <typename Request>
  absl::StatusOr<std::shared_ptr<Stream>> Subscribe(Request request, const StreamHandlers& handlers,
                                                    const Patience& patience) {
    absl::StatusOr<std::shared_ptr<Stream>> stream;
    MB_RETURN_IF_ERROR(AsClient(patience, [&](uint64_t client) {
      request.set_client_id(client);
      stream = connection_->Subscribe(request, handlers, patience);
      return stream.status();
    }));
    return stream;
  }

  // For a request that gives something back; see Connection::Deliver. What the daemon has forgotten
  // counts as given back.
  template <typename Response, typename Request>
  absl::Status GiveBack(Request request) {
    Address(request);
    return connection_->Deliver([request](Connection::Post post) {
      Response response;
      const absl::Status status = post(request, response);
      return absl::IsNotFound(status) ? absl::OkStatus() : status;
    });
  }
  // GiveBack for charges, of which the daemon may have forgotten only some.
  absl::Status Free(v1::FreeRequest request);
  // Gives an Allocate or a Reserve up, whatever has become of it.
  void Undo(uint64_t request_id);

  // A request that may queue, and brings its own id. Before each send, `set_wait` gets the
  // milliseconds that are left. If it fails after a reply was lost, or the wait is interrupted,
  // `undo` runs.
  template <typename Response, typename Request, typename SetWait, typename GiveUp>
  absl::StatusOr<Response> Await(Request& request, Patience patience, SetWait set_wait,
                                 GiveUp undo) {
    int sends = 0;
    patience.before_send = [&] {
      ++sends;
      set_wait(MillisUntil(patience.queued_until));
    };
    absl::StatusOr<Response> response = [&] {
      const Interruptible waiting;
      return Send<Response>(request, patience);
    }();
    const bool unanswered = ReplyLost(response.status()) || absl::IsCancelled(response.status());
    // A daemon that does not know the client or the target has granted nothing.
    const bool failed = !response.ok() && !absl::IsNotFound(response.status());
    if (failed && sends > (unanswered ? 0 : 1)) undo();
    return response;
  }
  template <typename Response, typename Request, typename SetWait, typename GiveUp>
  absl::StatusOr<Response> Await(Request& request, Instant deadline, SetWait set_wait,
                                 GiveUp undo) {
    const Patience patience{.queued_until = deadline, .return_by = Patience::ReturnBy(deadline)};
    return Await<Response>(request, patience, set_wait, undo);
  }

  // Await for Allocate or Reserve.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Charge(Request request, const Patience& patience) {
    return Await<Response>(
        request, patience, [&](uint64_t left) { request.mutable_attempt()->set_wait_ms(left); },
        [&] { Undo(request.request_id()); });
  }

 private:
  template <typename Request>
  void Address(Request& request) const {
    request.set_client_id(client_id_);
    if constexpr (requires { request.request_id(); }) request.set_request_id(NewRequestId());
  }

  template <typename Response, typename Request>
  absl::StatusOr<Response> Send(Request& request, const Patience& patience) {
    Response response;
    MB_RETURN_IF_ERROR(AsClient(patience, [&](uint64_t client) {
      request.set_client_id(client);
      return connection_->Call(request, response, patience);
    }));
    return response;
  }

  static uint64_t MillisUntil(Instant deadline);
  void OnReturn() override;
  // Runs `send` with the client's id, and again if the client turns out to need a new one.
  absl::Status AsClient(const Patience& patience, absl::FunctionRef<absl::Status(uint64_t)> send);
  // Repeats the Attach. A daemon that knows the client confirms it, and any other makes a new one.
  absl::Status Rejoin(Instant return_by);

  const std::shared_ptr<Connection> connection_;
  const v1::AttachRequest request_;
  const v1::AttachResponse facts_;
  const std::shared_ptr<DeviceOrder> order_ = std::make_shared<DeviceOrder>();
  WeakList<ReturnWatcher> watchers_;
  std::atomic<uint64_t> client_id_;
  std::atomic<bool> mismatched_ = false;  // The latest daemon speaks none of our protocols.
  mutable std::mutex mutex_;
  std::string domain_;
};

}  // namespace mb::connection
