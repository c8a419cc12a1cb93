#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel_posix.h>
#include <sys/socket.h>

#include <chrono>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/unix_socket.h"

namespace mb::kubelet {

// Makes blocking calls to one gRPC service on a Unix socket. It opens the connection itself,
// because gRPC would pause for up to minutes before it tried a restarted peer again. A call on a
// broken connection is retried once, so the peer may get it twice.
// Threads: one at a time.
template <typename Service>
class UnixGrpcClient {
 public:
  using Stub = typename Service::Stub;
  template <typename Request, typename Response>
  using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

  // `peer` names the server in error messages, as in "the kubelet".
  UnixGrpcClient(std::string peer, std::string socket)
      : peer_(std::move(peer)), socket_(std::move(socket)) {}

  // Unavailable if the peer is gone or silent.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request) {
    const bool fresh = stub_ == nullptr;
    if (fresh) MB_RETURN_IF_ERROR(Connect());
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + kCallTimeout);
    Response response;
    const grpc::Status status = ((*stub_).*method)(&context, request, &response);
    if (status.ok()) return response;
    const bool gone =
        status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::CANCELLED;
    if (!gone && status.error_code() != grpc::DEADLINE_EXCEEDED) {
      return absl::Status(static_cast<absl::StatusCode>(status.error_code()),
                          status.error_message());
    }
    stub_.reset();
    if (gone && !fresh) return Call(method, request);
    return absl::UnavailableError(absl::StrFormat("%s gave no answer at %s: %s", peer_,
                                                  Quote(socket_), status.error_message()));
  }

 private:
  static constexpr std::chrono::seconds kCallTimeout{10};

  absl::Status Connect() {
    absl::StatusOr<UniqueFd> connection = ConnectUnix(socket_, SOCK_STREAM | SOCK_NONBLOCK);
    if (!connection.ok()) {
      return absl::UnavailableError(
          absl::StrFormat("%s is out of reach: %s", peer_, connection.status().message()));
    }
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    stub_ = Service::NewStub(
        grpc::CreateCustomInsecureChannelFromFd("localhost", connection->Release(), arguments));
    return absl::OkStatus();
  }

  const std::string peer_;
  const std::string socket_;
  std::unique_ptr<Stub> stub_;
};

}  // namespace mb::kubelet
