#pragma once

#include <functional>
#include <memory>
#include <unordered_map>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/core/messages.h"
#include "daemon/server/allotment.h"
#include "google/protobuf/message.h"

// The seam between the services and gRPC, whose headers they do without.
// Threads: the loop's.
namespace mb::server {

using Message = google::protobuf::Message;

// gRPC's clients drop a call whose trailers pass 8 KiB, encoded.
inline constexpr size_t kMaxErrorText = 2000;

// Who is behind a connection.
struct Identity {
  core::Peer peer;
  // Why the daemon cannot follow the peer's process, which therefore cannot be a client.
  // OutOfRange means that the connection is past a limit, and gets no other answer.
  absl::Status unwatched;
  std::shared_ptr<Allotment> allotment;  // Null in a direct call.
};

// The core checks that the client is this process's.
inline absl::StatusOr<core::Caller> CallerOf(const Identity& identity, uint64_t client) {
  if (!identity.unwatched.ok()) return identity.unwatched;
  return core::Caller{identity.peer.process, ClientId{client}};
}

// For a call of any service that the core answers later.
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
  // Messages that the caller has not made room for yet.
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
  // A handler's error ends the call.
  using Handler = std::function<absl::Status(const CallPtr&, const Message& request)>;

  // A method that answers at once.
  template <typename Service, typename Request, typename Response>
  void Add(Service* service,
           absl::Status (Service::*method)(const Identity&, const Request&, Response&)) {
    handlers_[Request::descriptor()] = [=](const CallPtr& call, const Message& request) {
      Response response;
      absl::Status status =
          (service->*method)(call->identity(), static_cast<const Request&>(request), response);
      if (status.ok()) call->Send(response);
      return status;
    };
  }

  // A method that keeps the call, to answer later or to stream.
  template <typename Service, typename Request>
  void Add(Service* service, absl::Status (Service::*method)(const CallPtr&, const Request&)) {
    handlers_[Request::descriptor()] = [=](const CallPtr& call, const Message& request) {
      return (service->*method)(call, static_cast<const Request&>(request));
    };
  }

  // `parse` fills in an empty request of `type`, and returns whether it could.
  absl::Status Dispatch(const CallPtr& call, const google::protobuf::Descriptor& type,
                        absl::FunctionRef<bool(Message&)> parse) const {
    const auto found = handlers_.find(&type);
    if (found == handlers_.end()) return absl::UnimplementedError("this daemon lacks the method");
    const std::unique_ptr<Message> request(
        google::protobuf::MessageFactory::generated_factory()->GetPrototype(&type)->New());
    if (!parse(*request)) {
      return absl::InvalidArgumentError("the request is not a valid " + type.full_name());
    }
    return found->second(call, *request);
  }

 private:
  std::unordered_map<const google::protobuf::Descriptor*, Handler> handlers_;
};

}  // namespace mb::server
