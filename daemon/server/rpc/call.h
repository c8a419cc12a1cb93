#pragma once

#include <functional>
#include <memory>
#include <unordered_map>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/core/api/messages.h"
#include "daemon/server/peers/resource_quota.h"
#include "google/protobuf/message.h"

// What a service's handler sees of an RPC, whether that came over gRPC or as a direct call: the
// caller's Identity, the Call to answer, and the Routes that find the handler. The services thus
// need no gRPC header.
// Threads: only the event loop's.
namespace mb::server {

using Message = google::protobuf::Message;

// Error messages are cut to this length, since gRPC's clients drop a call whose trailers pass 8
// KiB, encoded.
inline constexpr size_t kMaxErrorText = 2000;

// Who is behind a connection.
struct Identity {
  core::Peer peer;
  // Not OK if the daemon cannot watch the peer's process, which therefore cannot be a client.
  // OutOfRange means that the connection is past a quota, and every call on it gets this error.
  absl::Status admission_error;
  std::shared_ptr<ResourceQuota> quota;
};

// Names the sender of a request to the core, which checks that `client` belongs to that process.
inline absl::StatusOr<core::Caller> CallerOf(const Identity& identity, uint64_t client) {
  if (!identity.admission_error.ok()) return identity.admission_error;
  return core::Caller{identity.peer.process, ClientId{client}};
}

// An id, unique across the services, for a call that the core will answer later.
inline core::CallId NewCallId() {
  static uint64_t last = 0;
  return core::CallId{++last};
}

// One RPC. Once it has ended, for whatever reason, its methods do nothing and its callbacks have
// been dropped. No method runs a callback.
class Call {
 public:
  virtual ~Call() = default;

  virtual const Identity& identity() const = 0;

  // Sends the next message of a stream, or the response that ends a unary call. Returns false if
  // the response was too large to send now, and the call has ended in an error instead.
  virtual bool Send(const Message& message) = 0;
  // Ends the call, after what was sent. A unary call can only end in an error this way.
  virtual void Finish(const absl::Status& status) = 0;
  // The number of messages that were sent and that the caller has not made room for yet.
  virtual size_t backlog() const = 0;

  // Runs if the caller cancels or its connection closes before the call has ended.
  virtual void OnAbandoned(std::function<void()> callback) = 0;
  // Runs whenever the backlog of a stream falls to zero.
  virtual void OnDrained(std::function<void()> callback) = 0;
};

using CallPtr = std::shared_ptr<Call>;

// The handler of each method, found by its request's type, which no two methods share.
class Routes {
 public:
  // Fills in an empty request, and returns whether it could.
  using Parse = absl::FunctionRef<bool(Message&)>;

  // Adds a handler that answers at once. A handler's error ends the call.
  template <typename Service, typename Request, typename Response>
  void Add(Service* service,
           absl::Status (Service::*method)(const Identity&, const Request&, Response&)) {
    AddHandler<Request>([=](const CallPtr& call, const Request& request) {
      Response response;
      absl::Status status = (service->*method)(call->identity(), request, response);
      if (status.ok()) call->Send(response);
      return status;
    });
  }

  // Adds a handler that keeps the call, to answer later or to stream.
  template <typename Service, typename Request>
  void Add(Service* service, absl::Status (Service::*method)(const CallPtr&, const Request&)) {
    AddHandler<Request>(std::bind_front(method, service));
  }

  // Runs the handler for requests of `type`.
  absl::Status Dispatch(const CallPtr& call, const google::protobuf::Descriptor& type,
                        Parse parse) const {
    const auto found = handlers_.find(&type);
    if (found == handlers_.end()) return absl::UnimplementedError("this daemon lacks the method");
    return found->second(call, parse);
  }

 private:
  template <typename Request, typename Handler>
  void AddHandler(Handler handler) {
    handlers_[Request::descriptor()] = [handler](const CallPtr& call, Parse parse) {
      Request request;
      if (parse(request)) return handler(call, request);
      return absl::InvalidArgumentError("the request is not a valid " + request.GetTypeName());
    };
  }

  std::unordered_map<const google::protobuf::Descriptor*,
                     std::function<absl::Status(const CallPtr&, Parse)>>
      handlers_;
};

}  // namespace mb::server
