#include "daemon/core/sharing.h"

#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/domain_rules.h"
#include "daemon/core/once.h"

namespace mb::core {
namespace {

absl::Status Unknown(const OpenRequest& request, const Peer& peer) {
  if (request.owner && !peer.admin && NameOwner{.uid = *request.owner} != NameOwner::Of(peer)) {
    return absl::NotFoundError(absl::StrFormat(
        "user %d has no public shared buffer %s; its maker must seal it as public, and `membroker "
        "buffer list` shows those that you may open",
        *request.owner, Quote(request.name)));
  }
  return absl::NotFoundError(absl::StrFormat(
      "there is no shared buffer %s of %s: it was never made, or was removed, evicted or closed by "
      "its last user; `membroker buffer list` shows those that exist%s",
      Quote(request.name), request.owner ? absl::StrFormat("user %d", *request.owner) : "yours",
      request.owner ? "" : ", and another user's needs its owner named"));
}

absl::StatusOr<SharedBuffer*> FindUse(const Client& client, UseId use) {
  if (const auto found = client.uses.find(use); found != client.uses.end()) {
    return found->second.buffer;
  }
  return absl::NotFoundError(absl::StrFormat(
      "this client has no use %d of a shared buffer: it is another's, or was closed already",
      Raw(use)));
}

}  // namespace

absl::Status Sharing::Open(CallId call, Client& client, const OpenRequest& request) {
  MB_ASSIGN_OR_RETURN(const bool repeated, Repeat(call, client, request));
  if (repeated) return absl::OkStatus();
  const Peer& peer = PeerOf(client);
  MB_RETURN_IF_ERROR(CheckRequest(request, peer));
  if (client.uses.size() + client.name_waits.size() >= kMaxUsesPerClient) {
    return absl::OutOfRangeError(absl::StrFormat(
        "this client has its limit of %d open shared buffers; close some", kMaxUsesPerClient));
  }
  MB_RETURN_IF_ERROR(world_.journal_problem);

  SharedBuffer* buffer = shelf_.Find(request, peer);
  if (buffer != nullptr && request.mode != SharedMode::kOpen && IsLost(*buffer)) {
    shelf_.Unname(*std::exchange(buffer, nullptr));
  }
  if (buffer == nullptr && request.mode != SharedMode::kOpen) {
    Reply(call, Claim(client, request));
    return absl::OkStatus();
  }
  if (buffer != nullptr && request.mode == SharedMode::kCreate) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "the shared buffer %s %s; choose another name, or remove it with `membroker buffer rm`",
        Quote(request.name), buffer->sealed ? "exists already" : "is being filled already"));
  }
  if (buffer != nullptr) MB_RETURN_IF_ERROR(CheckMayOpen(world_, *buffer, peer));
  if (buffer != nullptr && CanOpen(*buffer)) {
    Reply(call, Hold(client, request.id, *buffer));
    return absl::OkStatus();
  }
  Instant deadline = After(world_.now, std::max(request.wait, Duration::zero()));
  if (buffer != nullptr && IsAwaited(*buffer)) deadline = std::max(deadline, hand_backs_due_);
  if (deadline <= world_.now) return NotSealed(request, peer, {});
  if (client.name_waits.size() == kMaxWaitersPerClient) {
    return absl::OutOfRangeError(
        absl::StrFormat("this client has its limit of %d waits for shared buffers; let one end",
                        kMaxWaitersPerClient));
  }
  waits_.Add({call, &client, request, world_.now, deadline});
  return absl::OkStatus();
}

absl::Status Sharing::CheckRequest(const OpenRequest& request, const Peer& peer) const {
  if (request.mode < SharedMode::kOpen || request.mode > SharedMode::kGetOrCreate) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d is not a mode; use OPEN, CREATE or GET_OR_CREATE", Raw(request.mode)));
  }
  if (request.owner && request.mode != SharedMode::kOpen) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the shared buffer %s cannot be made for user %d; name an owner only to open a buffer",
        Quote(request.name), *request.owner));
  }
  // With a listener's domain in front, a name may be longer than one that can be chosen.
  return shelf_.Find(request, peer) != nullptr ? absl::OkStatus() : CheckBufferName(request.name);
}

absl::StatusOr<bool> Sharing::Repeat(CallId call, Client& client, const OpenRequest& request) {
  if (NameWait* wait = NameWaits::Find(client, request.id)) {
    Reply(wait->call, absl::CancelledError("a retry of the request took its place"));
    waits_.Redirect(*wait, call);
    return true;
  }
  if (const auto found = client.opens.find(request.id); found != client.opens.end()) {
    const UseId id = found->second;
    Use& use = client.uses.at(id);
    if (use.buffer->reach != Reach::kMissing || id == use.buffer->key) {
      Reply(call, Opened{id, use.buffer->sealed, /*repeated=*/true});
      return true;
    }
    // The daemon went before the client had mapped the buffer, so the request starts afresh.
    client.opens.erase(std::exchange(use.request, RequestId{}));
    End(client, id);
    return false;
  }
  if (client.receipts.Find(request.id) != nullptr) return Spent(request.id);
  return false;
}

Opened Sharing::List(Client& client, RequestId id, UseId use, SharedBuffer& buffer) {
  client.uses.emplace(use, Use{&buffer, id});
  if (Raw(id) != 0) client.opens.emplace(id, use);
  world_.changes.uses.emplace_back(client.id, use);
  return {use, buffer.sealed};
}

absl::StatusOr<Opened> Sharing::Claim(Client& client, const OpenRequest& request) {
  if (shelf_.all().size() >= kMaxSharedBuffers) {
    return absl::OutOfRangeError(absl::StrFormat(
        "the daemon has its limit of %d shared buffers; remove some with `membroker buffer rm`",
        kMaxSharedBuffers));
  }
  SharedBuffer& buffer = shelf_.Claim(request.name, client);
  return List(client, request.id, buffer.key, buffer);
}

absl::StatusOr<Opened> Sharing::Hold(Client& client, RequestId id, SharedBuffer& buffer) {
  MB_RETURN_IF_ERROR(CheckMayOpen(world_, buffer, PeerOf(client)));
  Record(EventKind::kBufferOpen, buffer, client);
  return List(client, id, shelf_.AddUse(buffer, client), buffer);
}

void Sharing::Reply(CallId call, absl::StatusOr<Opened> result) {
  world_.Reply(call, result.ok() ? Answer(*std::move(result)) : result.status());
}

absl::StatusOr<ChargeId> Sharing::Seal(Client& client, SealRequest request) {
  MB_ASSIGN_OR_RETURN(SharedBuffer * buffer, FindUse(client, request.use));
  if (const Sealed* done = buffer->sealed.get()) {
    const bool same = request.use == buffer->key && request.size == done->size &&
                      (done->charged.zero() || request.segment == done->id);
    if (same) return done->id;
    return absl::FailedPreconditionError(absl::StrFormat(
        "the shared buffer %s is sealed and cannot change; make another", Quote(buffer->name)));
  }
  if (!buffer->named) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the shared buffer %s was removed while it was being filled; close it and start again",
        Quote(buffer->name)));
  }
  MB_RETURN_IF_ERROR(CheckSeal(client, request));

  Sealed sealed{.id = request.segment,
                .device = request.device,
                .size = request.size,
                .metadata = std::move(request.metadata),
                .kept = request.keep,
                .is_public = request.is_public,
                .evictable = request.evictable};
  if (request.size.zero()) {
    sealed.id = ChargeId{world_.NextId()};
  } else {
    const Charge segment = charges_.Surrender(client, request.segment);
    sealed.device = segment.device;
    sealed.charged = segment.size;
    buffer->by_descriptor =
        segment.backing == Backing::kVmm || world_.devices[segment.device].spec.always_descriptors;
    if (!HasMemoryHere(segment)) buffer->reach = Reach::kMissing;
  }
  const ChargeId id = sealed.id;
  shelf_.Seal(*buffer, std::make_shared<const Sealed>(std::move(sealed)));
  Record(EventKind::kBufferSeal, *buffer, client);
  if (!CanOpen(*buffer)) AwaitHandBacks();
  ServeWaiters(*buffer);
  return id;
}

absl::Status Sharing::CheckSeal(Client& client, const SealRequest& request) const {
  if (request.size.zero() != (Raw(request.segment) == 0)) {
    return absl::InvalidArgumentError(
        "a shared buffer has a segment exactly if its size is above zero; give both or neither");
  }
  if (request.size.zero()) {
    MB_RETURN_IF_ERROR(CheckDevice(world_, request.device));
  } else {
    MB_ASSIGN_OR_RETURN(const Charge* charge, Charges::Find(client, request.segment));
    if (charge->kind != ChargeKind::kSegment || !IsFresh(request.segment, *charge) ||
        charge->origin == Origin::kReissuing) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%d is not a fresh segment; allocate one with to_share", Raw(request.segment)));
    }
    if (request.size > charge->size) {
      return absl::InvalidArgumentError(
          absl::StrFormat("a size of %d bytes does not fit in segment %d, which has %d",
                          request.size.count(), Raw(request.segment), charge->size.count()));
    }
  }
  MB_RETURN_IF_ERROR(CheckMetadata(request.metadata, request.size));
  if (shelf_.metadata_bytes() + WeightOf(request.metadata) <= kMaxMetadataInAll) {
    return world_.journal_problem;
  }
  return absl::OutOfRangeError(absl::StrFormat(
      "the metadata of all shared buffers would pass the limit of %s; remove some buffers",
      FormatBytes(kMaxMetadataInAll)));
}

absl::Status Sharing::Close(Client& client, const CloseRequest& request) {
  const auto close = [&]() -> absl::StatusOr<uint64_t> {
    if (Raw(request.undo) == 0) {
      MB_RETURN_IF_ERROR(FindUse(client, request.use).status());
      End(client, request.use);
      return 0;
    }
    if (NameWait* wait = NameWaits::Find(client, request.undo)) {
      Abandon(wait->call, absl::CancelledError("the client gave the request up"));
    } else if (const auto found = client.opens.find(request.undo); found != client.opens.end()) {
      End(client, found->second);
    }
    world_.KeepReceipt(client, request.undo, {Receipt::Kind::kUndone});
    return 0;
  };
  return Once(world_, client, request.id, close).status();
}

void Sharing::End(Client& client, UseId use) {
  const Use ended = client.uses.extract(use).mapped();
  world_.changes.uses.emplace_back(client.id, use);
  client.opens.erase(ended.request);
  world_.KeepReceipt(client, ended.request, {Receipt::Kind::kUndone});
  SharedBuffer& buffer = *ended.buffer;
  const std::string name = buffer.name;
  if (buffer.sealed) Record(EventKind::kBufferClose, buffer, client);
  shelf_.EndUse(buffer, use);
  ServeWaiters(name);
}

absl::Status Sharing::Remove(const Peer& actor, const RemoveRequest& request) {
  const OpenRequest asked{.name = request.name, .owner = request.owner};
  MB_RETURN_IF_ERROR(CheckRequest(asked, actor));
  SharedBuffer* buffer = shelf_.Find(asked, actor);
  if (buffer == nullptr) return Unknown(asked, actor);
  const std::string name = buffer->name;
  if (!actor.admin && !IsOwnedBy(*buffer, actor)) {
    MB_RETURN_IF_ERROR(CheckMayOpen(world_, *buffer, actor));
    return absl::PermissionDeniedError(
        absl::StrFormat("user %s may not remove the shared buffer %s; ask its creator, %s, or an "
                        "operator",
                        Quote(actor.user), Quote(request.name), Quote(buffer->owner_name)));
  }
  if (buffer->sealed) {
    Event event = shelf_.About(EventKind::kBufferRemoval, *buffer);
    event.actor_pid = actor.pid;
    event.actor_uid = actor.uid;
    recorder_.Activity(event);
  }
  shelf_.Unname(*buffer);
  ServeWaiters(name);
  return absl::OkStatus();
}

void Sharing::ServeWaiters(const SharedBuffer& buffer) {
  const std::set<std::string> names = {buffer.name, NameOnMainSocket(buffer)};
  for (const std::string& name : names) ServeWaiters(name);
}

void Sharing::ServeWaiters(const std::string& name) {
  for (NameWait* waiting : waits_.For(name)) {
    SharedBuffer* buffer = shelf_.Find(waiting->request, PeerOf(*waiting->client));
    if (buffer != nullptr && CanOpen(*buffer)) {
      const NameWait wait = waits_.Take(*waiting);
      Reply(wait.call, Hold(*wait.client, wait.request.id, *buffer));
    } else if (waiting->request.mode == SharedMode::kGetOrCreate &&
               (buffer == nullptr || IsLost(*buffer))) {
      if (buffer != nullptr) shelf_.Unname(*buffer);
      const NameWait wait = waits_.Take(*waiting);
      Reply(wait.call, Claim(*wait.client, wait.request));
    }
  }
}

void Sharing::Abandon(CallId call, const absl::Status& why) {
  if (NameWait* wait = waits_.Find(call)) Reply(waits_.Take(*wait).call, why);
}

void Sharing::AbandonWaits(Client& client, const absl::Status& why) {
  while (!client.name_waits.empty()) Abandon(client.name_waits.back()->call, why);
}

void Sharing::AbandonAll(const absl::Status& why) {
  while (!waits_.all().empty()) Abandon(waits_.all().begin()->second.call, why);
}

void Sharing::EndClaims(Client& client) {
  for (auto next = client.uses.begin(); next != client.uses.end();) {
    const auto [use, entry] = *next++;
    if (!entry.buffer->sealed) End(client, use);
  }
}

void Sharing::EndUses(Client& client) {
  while (!client.uses.empty()) End(client, client.uses.begin()->first);
}

void Sharing::OnTick() {
  if (hand_backs_due_ <= world_.now) {
    hand_backs_due_ = kNever;
    std::set<std::string> names;
    for (const auto& [place, wait] : waits_.all()) names.insert(wait.request.name);
    for (const std::string& name : names) ServeWaiters(name);
  }
  while (const NameWait* wait = waits_.FirstDueBy(world_.now)) {
    Abandon(wait->call,
            NotSealed(wait->request, PeerOf(*wait->client), world_.now - wait->arrival));
  }
}

absl::Status Sharing::NotSealed(const OpenRequest& request, const Peer& peer,
                                Duration waited) const {
  const std::string& name = request.name;
  const SharedBuffer* buffer = shelf_.Find(request, peer);
  if (buffer != nullptr ? buffer->sealed != nullptr : shelf_.WasLost(request, peer)) {
    return OutOfReach(name, buffer);
  }
  if (buffer == nullptr) return Unknown(request, peer);
  return absl::AbortedError(absl::StrFormat(
      "pid %d is still filling the shared buffer %s%s; wait longer or, if it is stuck, revoke its "
      "claim with `membroker buffer rm`",
      PeerOf(*buffer->uses.begin()->second).pid, Quote(name),
      waited == Duration::zero() ? "" : " after a wait of " + FormatDuration(waited)));
}

void Sharing::Record(EventKind kind, const SharedBuffer& buffer, const Client& client) {
  Event event = shelf_.About(kind, buffer);
  event.pid = PeerOf(client).pid;
  event.uid = PeerOf(client).uid;
  event.client = client.id;
  recorder_.Activity(event);
}

}  // namespace mb::core
