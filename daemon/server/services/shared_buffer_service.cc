#include "daemon/server/services/shared_buffer_service.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/base/log.h"
#include "daemon/server/rpc/wire.h"

namespace mb::server {
namespace {

v1::SharedStatus StatusToWire(const core::SharedStatus& status) {
  v1::SharedStatus wire;
  wire.set_name(status.name);
  wire.set_state(static_cast<v1::SharedState>(status.state));
  if (const core::Sealed* sealed = status.sealed.get()) {
    wire.set_id(Raw(sealed->id));
    wire.set_device(sealed->device);
    wire.set_size_bytes(sealed->size.count());
    wire.set_charged_bytes(sealed->charged.count());
    wire.set_kept(sealed->kept);
    wire.set_public_(sealed->is_public);
    wire.set_evictable(sealed->evictable);
    wire.set_tensors(sealed->metadata.tensors.size());
  }
  wire.set_domain(status.domain);
  wire.set_home(status.home);
  wire.set_owner(Printable(status.owner));
  if (status.owner_uid) wire.set_owner_uid(*status.owner_uid);
  for (const core::SharedUser& user : status.users) {
    v1::SharedUser& out = *wire.add_users();
    out.set_pid(user.pid);
    out.set_user(Printable(user.user));
    out.set_command(user.command);
    out.set_domain(user.domain);
  }
  wire.set_waiters(status.waiters);
  if (status.idle) wire.set_idle_ms(*status.idle / std::chrono::milliseconds(1));
  return wire;
}

template <typename Request>
std::optional<uint32_t> OwnerIn(const Request& wire) {
  return wire.has_owner_uid() ? std::optional(wire.owner_uid()) : std::nullopt;
}

bool IsLarge(const SharedMetadata& metadata) {
  return metadata.tensors.size() > 256 || metadata.user_data.size() > (256 << 10);
}

}  // namespace

void SharedBufferService::AddTo(Routes& routes) {
  routes.Add(this, &SharedBufferService::Open);
  routes.Add(this, &SharedBufferService::Seal);
  routes.Add(this, &SharedBufferService::Close);
  routes.Add(this, &SharedBufferService::Remove);
  routes.Add(this, &SharedBufferService::List);
}

bool SharedBufferService::Reply(core::CallId id, const core::Answer& answer) {
  const auto node = opening_.extract(id);
  if (node.empty()) return false;
  const auto* opened = std::get_if<core::Opened>(&answer);
  if (opened == nullptr) {
    node.mapped().call->Finish(std::get<absl::Status>(answer));
  } else if (!opened->sealed || !IsLarge(opened->sealed->metadata)) {
    SendOpened(node.mapped(), *opened);
  } else {
    large_replies_.emplace_back(node.mapped(), *opened);
    if (large_replies_.size() == 1) loop_.Post([this] { SendNextLarge(); });
  }
  return true;
}

void SharedBufferService::SendOpened(const Opening& opening, const core::Opened& opened) {
  v1::OpenSharedResponse response;
  response.set_use_id(Raw(opened.use));
  response.set_run_id(broker_.run_id());
  if (opened.sealed) *response.mutable_buffer() = Describe(*opened.sealed);
  if (opening.call->Send(response) || opened.repeated) return;
  // The client never learns of the use, so it could not close it. It may have gone by then.
  loop_.Post([this, caller = opening.caller, use = opened.use] {
    broker_.CloseShared(caller, {.use = use}).IgnoreError();
  });
}

void SharedBufferService::SendNextLarge() {
  SendOpened(large_replies_.front().first, large_replies_.front().second);
  large_replies_.pop_front();
  if (!large_replies_.empty()) loop_.Post([this] { SendNextLarge(); });
}

absl::Status SharedBufferService::Open(const CallPtr& call, const v1::OpenSharedRequest& wire) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(call->identity(), wire.client_id()));
  const core::CallId id = NewCallId();
  opening_.emplace(id, Opening{call, caller});
  call->OnAbandoned([this, id] { broker_.Cancel(id); });
  const auto mode = wire.mode() == v1::SHARED_MODE_UNSPECIFIED
                        ? core::SharedMode::kOpen
                        : static_cast<core::SharedMode>(wire.mode());
  broker_.OpenShared(id, caller,
                     {RequestId{wire.request_id()}, wire.name(), mode,
                      FromMilliseconds(wire.wait_ms()), OwnerIn(wire)});
  return absl::OkStatus();
}

absl::Status SharedBufferService::Seal(const Identity& identity, const v1::SealSharedRequest& wire,
                                       v1::SealSharedResponse& response) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  MB_ASSIGN_OR_RETURN(const DeviceIndex device, broker_.FindDevice(wire.device()));
  // Before the copy, which is far larger than the request.
  MB_RETURN_IF_ERROR(CheckMetadataAmount(wire.metadata().tensors_size(), Bytes()));
  MB_ASSIGN_OR_RETURN(
      const ChargeId id,
      broker_.SealShared(caller, {SharedUseId{wire.use_id()}, ChargeId{wire.segment_id()}, device,
                                  Bytes(wire.size_bytes()), mb::FromWire(wire.metadata()),
                                  wire.keep(), wire.public_(), wire.evictable()}));
  response.set_id(Raw(id));
  descriptors_.OnSealed(id);
  if (!devices_.Find(id)) {
    const std::vector<ChargeId> wanted = broker_.DescriptorsWantedFrom(caller);
    response.set_descriptor_wanted(std::binary_search(wanted.begin(), wanted.end(), id));
  }
  return absl::OkStatus();
}

absl::Status SharedBufferService::Close(const Identity& identity,
                                        const v1::CloseSharedRequest& wire,
                                        v1::CloseSharedResponse& /*response*/) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  return broker_.CloseShared(caller, {RequestId{wire.request_id()}, SharedUseId{wire.use_id()},
                                      RequestId{wire.undo_request_id()}});
}

absl::Status SharedBufferService::Remove(const Identity& identity,
                                         const v1::RemoveSharedRequest& wire,
                                         v1::RemoveSharedResponse& /*response*/) {
  const core::Peer& peer = identity.peer;
  MB_RETURN_IF_ERROR(broker_.RemoveShared(
      peer,
      {wire.name(), OwnerIn(wire), ClientId{wire.client_id()}, RequestId{wire.request_id()}}));
  LogInfo(
      absl::StrFormat("%s (uid %d, pid %d) removed the shared buffer %s%s", peer.user, peer.uid,
                      peer.pid, Quote(wire.name()),
                      wire.has_owner_uid() ? absl::StrFormat(" of uid %d", wire.owner_uid()) : ""));
  return absl::OkStatus();
}

absl::Status SharedBufferService::List(const Identity& identity,
                                       const v1::ListSharedRequest& /*wire*/,
                                       v1::ListSharedResponse& response) {
  for (const core::SharedStatus& status : broker_.ListShared(identity.peer)) {
    *response.add_buffers() = StatusToWire(status);
  }
  return absl::OkStatus();
}

v1::SealedBuffer SharedBufferService::Describe(const core::Sealed& sealed) const {
  v1::SealedBuffer wire;
  wire.set_id(Raw(sealed.id));
  wire.set_device(sealed.device);
  wire.set_size_bytes(sealed.size.count());
  if (!sealed.charged.zero()) {
    // A buffer that no device has was handed back after a restart, and takes a ticket.
    *wire.mutable_segment() = ToWire({.id = sealed.id, .size = sealed.charged},
                                     devices_.Find(sealed.id).value_or(device::SegmentHandle()));
  }
  *wire.mutable_metadata() = mb::ToWire(sealed.metadata);
  wire.set_kept(sealed.kept);
  return wire;
}

}  // namespace mb::server
