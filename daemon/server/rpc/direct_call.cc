#include "daemon/server/rpc/direct_call.h"

#include <sys/mman.h>

#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/os/unix_socket.h"
#include "membroker/v1/broker.pb.h"
#include "proto/convert.h"
#include "proto/direct.h"

namespace mb::server {

bool DirectCall::Start(std::string_view packet, const Routes& routes) {
  v1::DirectRequest wire;
  if (!wire.ParseFromArray(packet.data(), static_cast<int>(packet.size())) || wire.type().empty()) {
    return false;
  }
  if (const absl::Status status = Dispatch(wire.type(), wire.request(), routes); !status.ok()) {
    Finish(status);
  }
  return true;
}

absl::Status DirectCall::Dispatch(const std::string& type, const std::string& bytes,
                                  const Routes& routes) {
  is_status_ = type == kStatusRequestType;
  if (is_status_ && !identity_->peer.listener_domain.empty()) {
    return absl::UnimplementedError("a listener has no Admin service; use the main socket");
  }
  if (!is_status_ && !IsDirectType(type)) {
    return absl::UnimplementedError(
        absl::StrCat("a direct call cannot carry ", Quote(type), "; send it over gRPC"));
  }
  return routes.Dispatch(
      shared_from_this(),
      *google::protobuf::DescriptorPool::generated_pool()->FindMessageTypeByName(type),
      [&](Message& request) { return request.ParseFromString(bytes); });
}

void DirectCall::Abandon() {
  respond_ = nullptr;
  if (const auto callback = std::exchange(on_abandoned_, nullptr)) callback();
}

bool DirectCall::Send(const Message& message) {
  if (is_status_) return SendInFile(message);
  v1::DirectResponse wire;
  message.SerializeToString(wire.mutable_response());
  if (wire.ByteSizeLong() > kMaxPacketBytes) {
    Finish(absl::UnimplementedError("the response is too long; repeat the call over gRPC"));
    return false;
  }
  End(wire.SerializeAsString());
  return true;
}

bool DirectCall::SendInFile(const Message& message) {
  UniqueFd file(memfd_create("membroker-status", MFD_CLOEXEC));
  if (!file || !message.SerializeToFileDescriptor(file.get())) {
    Finish(
        absl::InternalError(ErrnoError(errno, "the daemon cannot store its response").message()));
    return false;
  }
  v1::DirectResponse wire;
  wire.set_response("");
  End(wire.SerializeAsString(), std::move(file));
  return true;
}

void DirectCall::Finish(const absl::Status& status) {
  v1::DirectResponse wire;
  wire.set_code(static_cast<uint32_t>(status.code()));
  wire.set_message(Printable(std::string(status.message().substr(0, kMaxErrorText))));
  End(wire.SerializeAsString());
}

void DirectCall::OnAbandoned(std::function<void()> callback) {
  if (respond_) on_abandoned_ = std::move(callback);
}

void DirectCall::End(std::string packet, UniqueFd file) {
  on_abandoned_ = nullptr;
  if (const Respond respond = std::exchange(respond_, nullptr))
    respond(std::move(packet), std::move(file));
}

}  // namespace mb::server
