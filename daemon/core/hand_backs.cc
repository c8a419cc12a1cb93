// The part of Sharing that deals with buffers whose memory an earlier daemon made.

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/sharing.h"

namespace mb::core {
namespace {

// Nothing about a GPU's descriptor tells whose memory it is, so whoever hands one back chooses what
// later users read. That is for the buffer's creator to choose, or an operator.
bool MayHandBack(const SharedBuffer& buffer, const Client& user) {
  const Peer& peer = PeerOf(user);
  return peer.admin || (peer.uid == buffer.owner && peer.bound == buffer.owner_bound);
}

bool LacksDescriptor(const SharedBuffer& buffer) {
  return buffer.reach == Reach::kMissing && buffer.by_descriptor && buffer.named;
}

// A user who could hand the descriptor back, or null.
const Client* KeeperOf(const SharedBuffer& buffer) {
  if (!LacksDescriptor(buffer)) return nullptr;
  for (const auto& [use, client] : buffer.uses) {
    if (MayHandBack(buffer, *client)) return client;
  }
  return nullptr;
}

}  // namespace

void Sharing::AwaitHandBacks() { hand_backs_due_ = world_.now + world_.settings.timing.hand_back; }

bool Sharing::IsAwaited(const SharedBuffer& buffer) const {
  return hand_backs_due_ != kNever && KeeperOf(buffer) != nullptr;
}

bool Sharing::IsLost(const SharedBuffer& buffer) const {
  return buffer.reach == Reach::kMissing && !IsAwaited(buffer);
}

std::vector<ChargeId> Sharing::WantedFrom(const Client& client) {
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

absl::Status Sharing::HandBack(const Process* process, ChargeId id,
                               absl::FunctionRef<absl::Status(const Sealed&)> take) {
  SharedBuffer* buffer = nullptr;
  bool allowed = false;
  for (const Device& device : world_.devices) {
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
  buffer->reach = Reach::kHandedBack;
  ServeWaiters(*buffer);
  return absl::OkStatus();
}

absl::Status Sharing::OutOfReach(const std::string& name, const SharedBuffer* buffer) const {
  std::string cause = "nobody kept its memory";
  if (const Client* keeper = buffer != nullptr ? KeeperOf(*buffer) : nullptr) {
    cause = absl::StrFormat("pid %d, which has it open, has not handed its descriptor back",
                            PeerOf(*keeper).pid);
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
