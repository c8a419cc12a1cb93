#include "daemon/core/sharing.h"

#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "daemon/core/access.h"
#include "daemon/core/domain_rules.h"
#include "daemon/core/once.h"

namespace mb::core {
namespace {

absl::Status Unknown(const std::string& name) {
  return absl::NotFoundError(absl::StrFormat(
      "there is no shared buffer %s: it was never made, or was removed, evicted or closed by its "
      "last user; `membroker buffer list` shows those that exist",
      Quote(name)));
}

absl::Status CheckMayOpen(const World& world, const SharedBuffer& buffer, const Peer& peer) {
  absl::Status access = CheckAccess(world, HomeOf(buffer), peer);
  if (access.ok()) return access;
  if (!CheckReach(HomeOf(buffer).name, peer).ok()) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "the name %s is taken outside this socket's domain; choose another", Quote(buffer.name)));
  }
  return absl::PermissionDeniedError(absl::StrFormat("the shared buffer %s belongs to %s, and %s",
                                                     Quote(buffer.name), Quote(HomeOf(buffer).name),
                                                     access.message()));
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

absl::Status Sharing::Open(CallId call, Client& client, OpenRequest request) {
  MB_ASSIGN_OR_RETURN(const bool repeated, Repeat(call, client, request));
  if (repeated) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(request.name, FullName(request.name, PeerOf(client)));
  if (request.mode < SharedMode::kOpen || request.mode > SharedMode::kGetOrCreate) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d is not a mode; use OPEN, CREATE or GET_OR_CREATE", Raw(request.mode)));
  }
  if (client.uses.size() + client.name_waits.size() >= kMaxUsesPerClient) {
    return absl::OutOfRangeError(absl::StrFormat(
        "this client has its limit of %d open shared buffers; close some", kMaxUsesPerClient));
  }
  MB_RETURN_IF_ERROR(world_.journal_problem);

  SharedBuffer* buffer = shelf_.Find(request.name);
  if (buffer != nullptr && request.mode != SharedMode::kOpen && IsLost(*buffer)) {
    MB_RETURN_IF_ERROR(CheckMayOpen(world_, *buffer, PeerOf(client)));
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
  if (buffer != nullptr) MB_RETURN_IF_ERROR(CheckMayOpen(world_, *buffer, PeerOf(client)));
  if (buffer != nullptr && CanOpen(*buffer)) {
    Reply(call, Hold(client, request.id, *buffer));
    return absl::OkStatus();
  }
  Instant deadline = After(world_.now, std::max(request.wait, Duration::zero()));
  if (buffer != nullptr && IsAwaited(*buffer)) deadline = std::max(deadline, hand_backs_due_);
  if (deadline <= world_.now) return NotSealed(request.name, {});
  if (client.name_waits.size() == kMaxWaitersPerClient) {
    return absl::OutOfRangeError(
        absl::StrFormat("this client has its limit of %d waits for shared buffers; let one end",
                        kMaxWaitersPerClient));
  }
  waits_.Add({call, &client, request, world_.now, deadline});
  return absl::OkStatus();
}

absl::StatusOr<std::string> Sharing::FullName(const std::string& name, const Peer& peer) const {
  std::string full = shelf_.FullName(name, peer);
  // With a listener's prefix, a name may be longer than one that can be chosen.
  if (shelf_.Find(full) == nullptr) MB_RETURN_IF_ERROR(CheckBufferName(name));
  return full;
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

  Sealed sealed{request.segment, request.device, request.size, Bytes(), std::move(request.metadata),
                request.keep};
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
  if (CanOpen(*buffer)) {
    Serve(*buffer);
  } else {
    AwaitHandBacks();
    HandOver(std::string(buffer->name));
  }
  return id;
}

void Sharing::Serve(SharedBuffer& buffer) {
  if (!buffer.named) return;
  std::vector<NameWait*> served = waits_.For(buffer.name);
  // Through a listener over the buffer, a wait that began first is under that listener's own name.
  for (const Domain* level = buffer.domain; level != nullptr; level = level->parent) {
    const Peer listener{.bound = level->name};
    if (shelf_.FullName(buffer.name, listener) != buffer.name) continue;
    for (NameWait* waiting : waits_.For(Shelf::NamePrefix(listener) + buffer.name)) {
      if (PeerOf(*waiting->client).bound == level->name) served.push_back(waiting);
    }
  }
  for (NameWait* waiting : served) {
    const NameWait wait = waits_.Take(*waiting);
    Reply(wait.call, Hold(*wait.client, wait.request.id, buffer));
  }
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
  HandOver(name);
}

absl::Status Sharing::Remove(const Peer& actor, const std::string& given) {
  MB_ASSIGN_OR_RETURN(const std::string name, FullName(given, actor));
  SharedBuffer* buffer = shelf_.Find(name);
  if (buffer == nullptr) return Unknown(name);
  // The same uid on another socket may be somebody else.
  if (!actor.admin && (actor.uid != buffer->owner || actor.bound != buffer->owner_bound)) {
    MB_RETURN_IF_ERROR(CheckMayOpen(world_, *buffer, actor));
    return absl::PermissionDeniedError(
        absl::StrFormat("user %s may not remove the shared buffer %s; ask its creator, %s, or an "
                        "operator",
                        Quote(actor.user), Quote(name), Quote(buffer->owner_name)));
  }
  if (buffer->sealed) {
    Event event = shelf_.About(EventKind::kBufferRemoval, *buffer);
    event.actor_pid = actor.pid;
    event.actor_uid = actor.uid;
    recorder_.Activity(event);
  }
  shelf_.Unname(*buffer);
  HandOver(name);
  return absl::OkStatus();
}

void Sharing::HandOver(const std::string& name) {
  SharedBuffer* lost = shelf_.Find(name);
  if (lost != nullptr && !IsLost(*lost)) return;
  for (NameWait* waiting : waits_.For(name)) {
    if (waiting->request.mode != SharedMode::kGetOrCreate) continue;
    if (lost != nullptr) {
      if (!CheckMayOpen(world_, *lost, PeerOf(*waiting->client)).ok()) continue;
      shelf_.Unname(*std::exchange(lost, nullptr));
    }
    const NameWait wait = waits_.Take(*waiting);
    absl::StatusOr<Opened> claim = Claim(*wait.client, wait.request);
    const bool claimed = claim.ok();
    Reply(wait.call, std::move(claim));
    if (claimed) return;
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
    for (const std::string& name : names) HandOver(name);
  }
  while (const NameWait* wait = waits_.FirstDueBy(world_.now)) {
    Abandon(wait->call, NotSealed(wait->request.name, world_.now - wait->arrival));
  }
}

absl::Status Sharing::NotSealed(const std::string& name, Duration waited) const {
  const SharedBuffer* buffer = shelf_.Find(name);
  if (buffer != nullptr ? buffer->sealed != nullptr : shelf_.WasLost(name)) {
    return OutOfReach(name, buffer);
  }
  if (buffer == nullptr) return Unknown(name);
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
