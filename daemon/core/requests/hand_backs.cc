// The part of SharedBufferRequests that recovers shared buffers after a restart. The new daemon has
// no descriptor for memory that the old one made, until a client that has the buffer open hands its
// descriptor back.

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/requests/shared_buffer_requests.h"

namespace mb::core {
namespace {

// Nothing about a GPU's descriptor tells whose memory it is, so whoever hands one back chooses what
// later users read. That is for the buffer's creator to choose, or an operator.
bool MayHandBack(const SharedBuffer& buffer, const Client& user) {
  const Peer& peer = PeerOf(user);
  return peer.admin || (peer.uid == buffer.owner && peer.listener_domain == buffer.owner_listener);
}

bool LacksDescriptor(const SharedBuffer& buffer) {
  return buffer.reach == BufferAccess::kMissing && buffer.by_descriptor && buffer.named;
}

// A user who could hand the descriptor back, or null.
const Client* DescriptorHolderOf(const SharedBuffer& buffer) {
  if (!LacksDescriptor(buffer)) return nullptr;
  for (const auto& [use, client] : buffer.uses) {
    if (MayHandBack(buffer, *client)) return client;
  }
  return nullptr;
}

}  // namespace

void SharedBufferRequests::AwaitHandBacks() {
  hand_backs_due_ = state_.now + state_.settings.timing.hand_back;
}

bool SharedBufferRequests::IsAwaited(const SharedBuffer& buffer) const {
  return hand_backs_due_ != kNever && DescriptorHolderOf(buffer) != nullptr;
}

bool SharedBufferRequests::IsLost(const SharedBuffer& buffer) const {
  return buffer.reach == BufferAccess::kMissing && !IsAwaited(buffer);
}

std::vector<ChargeId> SharedBufferRequests::DescriptorsWantedFrom(const Client& client) {
  std::vector<ChargeId> wanted;
  for (const auto& [id, use] : client.uses) {
    if (LacksDescriptor(*use.buffer) && MayHandBack(*use.buffer, client)) {
      wanted.push_back(use.buffer->sealed->id);
    }
  }
  std::sort(wanted.begin(), wanted.end());
  wanted.erase(std::unique(wanted.begin(), wanted.end()), wanted.end());
  return wanted;
}

absl::Status SharedBufferRequests::HandBack(const Process* process, ChargeId id,
                                            absl::FunctionRef<absl::Status(const Sealed&)> take) {
  SharedBuffer* buffer = nullptr;
  bool allowed = false;
  for (const Device& device : state_.devices) {
    const auto found = device.buffers.find(id);
    if (found == device.buffers.end()) continue;
    for (const auto& [use, client] : found->second->uses) {
      if (client->process != process) continue;
      buffer = found->second;
      allowed |= MayHandBack(*buffer, *client);
    }
  }
  if (buffer == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrFormat("this process has no shared buffer %d open", Raw(id)));
  }
  if (!allowed) {
    return absl::PermissionDeniedError(
        absl::StrFormat("only its creator, %s, or an operator may hand back the shared buffer %s",
                        Quote(buffer->owner_name), Quote(buffer->name)));
  }
  if (!buffer->by_descriptor) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the shared buffer %s has no descriptor", Quote(buffer->name)));
  }
  if (CanOpen(*buffer)) return absl::OkStatus();  // Another user was quicker.
  MB_RETURN_IF_ERROR(take(*buffer->sealed));
  buffer->reach = BufferAccess::kHandedBack;
  ServeWaiters(*buffer);
  return absl::OkStatus();
}

absl::Status SharedBufferRequests::LostBufferError(const std::string& name,
                                                   const SharedBuffer* buffer) const {
  std::string cause = "nobody kept its memory";
  if (const Client* holder = buffer != nullptr ? DescriptorHolderOf(*buffer) : nullptr) {
    cause = absl::StrFormat("pid %d, which has it open, has not handed its descriptor back",
                            PeerOf(*holder).pid);
  } else if (buffer != nullptr) {
    cause = buffer->by_descriptor
                ? "no process of its creator or of an operator has it open"
                : "an ipc handle ends with the daemon that made it, unlike a vmm descriptor";
  }
  return absl::NotFoundError(absl::StrFormat(
      "the shared buffer %s can no longer be opened: the daemon has restarted, and %s; fill it "
      "again",
      Quote(name), cause));
}

}  // namespace mb::core
