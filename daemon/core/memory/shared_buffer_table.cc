#include "daemon/core/memory/shared_buffer_table.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "daemon/core/model/access.h"

namespace mb::core {
namespace {

// Whether `peer` may learn that the buffer exists.
bool IsVisibleTo(const SharedBuffer& buffer, const Peer& peer) {
  return peer.admin || IsOwnedBy(buffer, peer) ||
         (buffer.sealed && buffer.sealed->is_public &&
          CheckWithinListener(HomeOf(buffer).name, peer).ok());
}

NameOwner OwnerAskedFor(const OpenRequest& request, const Peer& peer) {
  return request.owner ? NameOwner{.uid = *request.owner} : NameOwner::Of(peer);
}

}  // namespace

absl::Status CheckMayOpen(const CoreState& state, const SharedBuffer& buffer, const Peer& peer) {
  if (!IsVisibleTo(buffer, peer)) return absl::PermissionDeniedError("the buffer is private");
  if (IsOwnedBy(buffer, peer)) return absl::OkStatus();
  absl::Status access = CheckAccess(state, HomeOf(buffer), peer, AccessPurpose::kOpenPublicBuffer);
  if (access.ok()) return access;
  return absl::PermissionDeniedError(
      absl::StrFormat("the shared buffer %s is public only to the users of %s, and %s",
                      Quote(buffer.name), Quote(HomeOf(buffer).name), access.message()));
}

SharedBuffer* SharedBufferTable::Find(const BufferName& name) const {
  const auto found = names_.find(name);
  return found == names_.end() ? nullptr : found->second;
}

SharedBuffer* SharedBufferTable::Find(const OpenRequest& request, const Peer& peer) const {
  const std::string& name = request.name;
  SharedBuffer* buffer = Find({OwnerAskedFor(request, peer), name});
  const size_t split = name.find(kListenerSeparator);
  const bool may_name_listener = request.mode == SharedMode::kOpen && !request.owner &&
                                 peer.listener_domain.empty() && split != std::string::npos &&
                                 split > 0;
  if (buffer == nullptr && may_name_listener) {
    buffer = Find({{name.substr(0, split)}, name.substr(split + kListenerSeparator.size())});
  }
  return buffer != nullptr && IsVisibleTo(*buffer, peer) ? buffer : nullptr;
}

bool SharedBufferTable::WasLost(const OpenRequest& request, const Peer& peer) const {
  const NameOwner owner = NameOwner::Of(peer);
  return OwnerAskedFor(request, peer) == owner && lost_names_.contains({owner, request.name});
}

SharedBuffer& SharedBufferTable::Claim(const std::string& name, Client& filler) {
  ++version_;
  const SharedUseId key{state_.NextId()};
  SharedBuffer& buffer = buffers_[key] = {.key = key,
                                          .name = name,
                                          .owner = PeerOf(filler).uid,
                                          .owner_name = PeerOf(filler).user,
                                          .owner_listener = PeerOf(filler).listener_domain,
                                          .domain = filler.domain,
                                          .uses = {{key, &filler}}};
  names_.emplace(NameOf(buffer), &buffer);
  lost_names_.erase(NameOf(buffer));
  state_.changes.buffers.push_back(key);
  return buffer;
}

SharedBuffer& SharedBufferTable::Restore(const BufferRecord& record, Domain& domain) {
  SharedBuffer& buffer = buffers_[record.key] = {.key = record.key,
                                                 .name = record.name,
                                                 .named = record.named,
                                                 .owner = record.owner,
                                                 .owner_name = record.owner_name,
                                                 .owner_listener = record.owner_listener,
                                                 .domain = &domain};
  if (buffer.named) names_.emplace(NameOf(buffer), &buffer);
  return buffer;
}

void SharedBufferTable::Seal(SharedBuffer& buffer, std::shared_ptr<const Sealed> sealed) {
  metadata_bytes_ += buffer.metadata_bytes = WeightOf(sealed->metadata);
  buffer.sealed = std::move(sealed);
  state_.changes.seals.push_back(buffer.key);
  const Sealed& facts = *buffer.sealed;
  buffer.domain->buffers.emplace(facts.id, &buffer);
  state_.devices[facts.device].buffers.emplace(facts.id, &buffer);
  if (buffer.reach != BufferAccess::kOwn) state_.devices[facts.device].inherited += facts.charged;
  state_.ledger.ChargeShared(AccountOf(buffer), facts.charged, state_.now);
}

SharedUseId SharedBufferTable::AddUse(SharedBuffer& buffer, Client& client) {
  ++version_;
  if (buffer.uses.empty()) state_.changes.buffers.push_back(buffer.key);
  state_.devices[buffer.sealed->device].idle_buffers.erase(std::exchange(buffer.idle_place, 0));
  const SharedUseId use{state_.NextId()};
  buffer.uses.emplace(use, &client);
  return use;
}

void SharedBufferTable::EndUse(SharedBuffer& buffer, SharedUseId use) {
  buffer.uses.erase(use);
  KeepOrDestroy(buffer);
}

void SharedBufferTable::RemoveName(SharedBuffer& buffer) {
  names_.erase(NameOf(buffer));
  buffer.named = false;
  KeepOrDestroy(buffer);
}

void SharedBufferTable::KeepOrDestroy(SharedBuffer& buffer) {
  ++version_;
  state_.changes.buffers.push_back(buffer.key);
  if (!buffer.uses.empty()) return;
  const bool missing = buffer.reach == BufferAccess::kMissing;
  if (missing && buffer.named) lost_names_.insert(NameOf(buffer));
  if (missing || !buffer.named || !buffer.sealed || !buffer.sealed->kept) return Destroy(buffer);
  buffer.idle_since = state_.now;
  buffer.idle_place = ++last_idle_place_;
  state_.devices[buffer.sealed->device].idle_buffers.emplace(buffer.idle_place, &buffer);
}

void SharedBufferTable::Destroy(SharedBuffer& buffer) {
  if (buffer.named) names_.erase(NameOf(buffer));
  if (const Sealed* sealed = buffer.sealed.get()) {
    metadata_bytes_ -= buffer.metadata_bytes;
    buffer.domain->buffers.erase(sealed->id);
    Device& device = state_.devices[sealed->device];
    device.buffers.erase(sealed->id);
    device.idle_buffers.erase(buffer.idle_place);
    if (buffer.reach != BufferAccess::kOwn) device.inherited -= sealed->charged;
    if (!sealed->charged.zero()) {
      state_.ledger.CreditShared(AccountOf(buffer), sealed->charged, state_.now);
      segment_cache_.Release(sealed->device, sealed->id, sealed->charged);
      recorder_.Activity(MakeEvent(EventKind::kFree, buffer));
    }
  }
  buffers_.erase(SharedUseId{buffer.key});
}

void SharedBufferTable::MoveToParent(Domain& job) {
  for (const auto& [id, buffer] : job.buffers) {
    state_.ledger.CreditShared(AccountOf(*buffer), buffer->sealed->charged, state_.now);
    buffer->domain = job.parent;
    state_.changes.buffers.push_back(buffer->key);
    state_.ledger.ChargeShared(AccountOf(*buffer), buffer->sealed->charged, state_.now);
    Event left = recorder_.MakeEvent(EventKind::kFree, buffer->sealed->device, job);
    left.uid = buffer->owner;
    left.bytes = Bytes();
    recorder_.Activity(left);
  }
  job.parent->buffers.merge(job.buffers);
}

void SharedBufferTable::Evict(SharedBuffer& buffer) {
  recorder_.Activity(MakeEvent(EventKind::kBufferEviction, buffer));
  RemoveName(buffer);
}

Event SharedBufferTable::MakeEvent(EventKind kind, const SharedBuffer& buffer) const {
  Event event = recorder_.MakeEvent(kind, buffer.sealed->device, *buffer.domain);
  event.uid = buffer.owner;
  event.bytes = buffer.sealed->charged;
  event.charge = buffer.sealed->id;
  return event;
}

}  // namespace mb::core
