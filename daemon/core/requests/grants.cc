#include "daemon/core/requests/grants.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "daemon/core/admission/job_binding.h"
#include "daemon/core/explain/diagnosis_format.h"
#include "daemon/core/memory/allotment_limits.h"
#include "daemon/core/model/allotments.h"

namespace mb::core {
namespace {

Bytes Half(Bytes size) { return Bytes(size.count() / 2); }

Bytes SumOf(const std::vector<GrantedCharge>& charges) {
  Bytes sum;
  for (const GrantedCharge& charge : charges) sum += charge.size;
  return sum;
}

// Whether the driver has yet to make its memory. A segment from the pool has a new id over old
// memory, and a reservation has none.
bool IsNew(const GrantedCharge& charge) { return charge.memory == charge.id; }

bool HasUnusedGuarantee(const Account& client) {
  for (const Account* level = &client; level != nullptr; level = level->parent()) {
    if (level->min() > level->inner_claims()) return true;
  }
  return false;
}

// Whether some of the device's free memory is kept for a guarantee or a declared peak.
bool KeepsRoom(const Ledger& ledger, const DeviceAccount& root) {
  return root.inner_claims() > root.held() ||
         std::ranges::any_of(ledger.in_mid_burst(), [&](const Burster* burster) {
           return !burster->learned &&
                  std::ranges::any_of(burster->accounts, [&](const Account* account) {
                    return account->IsWithin(root);
                  });
         });
}

}  // namespace

Grants::Grants(CoreState& state, EventRecorder& recorder, SegmentCache& segment_cache,
               Reclaimer& reclaimer, UnmanagedMemory& unmanaged, Charges& charges, WaitQueue& queue,
               RefusalHistory& refusal_history)
    : state_(state),
      recorder_(recorder),
      segment_cache_(segment_cache),
      reclaimer_(reclaimer),
      unmanaged_(unmanaged),
      charges_(charges),
      queue_(queue),
      refusal_history_(refusal_history) {}

void Grants::Open(CallId call, ClientDeviceState& client_device, const ChargeRequest& request,
                  Instant arrival) {
  Waiter& waiter = *waiters_.emplace_hint(waiters_.end(), call, std::make_unique<Waiter>())->second;
  waiter.client_device = &client_device;
  waiter.call = call;
  waiter.request = request;
  waiter.restores = request.restore_least.has_value();
  waiter.arrival = arrival;
  waiter.movable =
      (request.movable || waiter.restores) && IsSpillAllowed(state_, *client_device.client);
  waiter.place = waiter.movable ? OnRequest(state_, client_device, arrival) : arrival;
  waiter.asked = state_.now;
  waiter.deadline = std::max(After(state_.now, request.wait), state_.reconnect_deadline);
  OnWake(state_, client_device);
  client_device.client->waiters.push_back(&waiter);
  if (request.driver_refused) OnDriverFull(waiter, "it refused the program's own allocation");
  if (request.before_context) return EnqueueBeforeContext(waiter);
  request.for_context ? EnqueueForContext(waiter) : Enqueue(waiter);
}

// A context lies outside the budget, so it waits only if it could take room that is kept for
// others.
void Grants::EnqueueBeforeContext(Waiter& waiter) {
  ClientDeviceState& client_device = *waiter.client_device;
  Device& device = state_.devices[client_device.device];
  waiter.total = device.spec.context;
  if (Domain* allotted = AllotmentOver(*client_device.client)) {
    return EnqueueInAllotment(waiter, *allotted);
  }
  DeviceAccount& root = device.account;
  if (client_device.present || HasUnusedGuarantee(client_device.account) ||
      !KeepsRoom(state_.ledger, root)) {
    return Close(waiter, core::Grant{client_device.device});
  }
  // From here on it is a plain `for_context` request, which has nothing to do with an allotment.
  waiter.request.before_context = false;
  waiter.account = waiter.domain = &root;
  const bool fits_outside_budget =
      root.usable() - root.room_for_contexts_and_newcomer() >= root.budget();
  fits_outside_budget ? Grant(waiter) : queue_.Add(waiter);
}

// The scheduler has counted the first context, so only a further one needs room in the allotment.
// The first waits only if the device cannot have one more.
void Grants::EnqueueInAllotment(Waiter& waiter, Domain& allotted) {
  ClientDeviceState& client_device = *waiter.client_device;
  if (waiter.total.zero() || client_device.present) return Grant(waiter);
  if (NeedsFurtherContext(allotted, client_device)) {
    waiter.account = waiter.domain = &allotted.per_device[client_device.device].account;
  } else if (!LackBesideContextOf(state_, client_device).zero()) {
    waiter.account = waiter.domain = &state_.devices[client_device.device].account;
  } else {
    return Grant(waiter);
  }
  queue_.Add(waiter);
}

// It is the driver that lacks the room, so only the device's own account can be in the way.
void Grants::EnqueueForContext(Waiter& waiter) {
  const DeviceIndex index = waiter.client_device->device;
  Device& device = state_.devices[index];
  waiter.account = waiter.domain = &device.account;
  waiter.total = std::min(device.spec.context, device.spec.budget);
  unmanaged_.ForgetExpectedContext(index, PeerOf(*waiter.client_device->client).pid);
  OnDriverFull(waiter, "it has no room for a context");
  queue_.Add(waiter);
}

void Grants::Enqueue(Waiter& waiter) {
  ClientDeviceState& client_device = *waiter.client_device;
  waiter.account = &client_device.account;
  waiter.domain = client_device.account.parent();
  waiter.total = Needed(waiter.request);
  waiter.binds = OutermostUnboundJob(client_device);
  if (waiter.request.bind_only) {
    if (waiter.binds == nullptr) return Close(waiter, core::Grant{client_device.device});
  } else if (waiter.binds != nullptr && !waiter.restores &&
             FindLackIfAlone(*waiter.domain, waiter.total,
                             state_.devices[client_device.device].spec.budget)
                     .limit != nullptr) {
    waiter.binds = nullptr;  // It is refused at once.
  }
  if (waiter.binds != nullptr) {
    waiter.account = waiter.domain = &waiter.binds->per_device[client_device.device].account;
  }
  queue_.Add(waiter);
}

bool Grants::Requeue() {
  if (bound_.empty()) return false;
  for (Waiter* waiter : std::exchange(bound_, {})) {
    waiter->limits_checked = 0;
    waiter->announced = waiter->forced = waiter->drains = false;
    waiter->deadlocked_since = kNever;
    waiter->verdict.reset();
    Enqueue(*waiter);
  }
  return true;
}

void Grants::Redirect(Waiter& waiter, CallId call) {
  state_.Reply(waiter.call, absl::CancelledError("a retry of the request took its place"));
  auto node = waiters_.extract(waiter.call);
  node.key() = waiter.call = call;
  waiters_.insert(std::move(node));
}

void Grants::Abandon(Waiter& waiter, const absl::Status& why) {
  if (Raw(waiter.order) != 0) {
    RollBack(waiter, true);
  } else {
    queue_.Remove(waiter);
  }
  RecordEndOfWait(EventKind::kCancel, waiter);
  Close(waiter, why);
}

void Grants::AbandonAll(const absl::Status& why) {
  while (!waiters_.empty()) Abandon(*waiters_.begin()->second, why);
}

Waiter* Grants::Find(CallId call) const {
  const auto found = waiters_.find(call);
  return found == waiters_.end() ? nullptr : found->second.get();
}

void Grants::Grant(Waiter& waiter) {
  ClientDeviceState& client_device = *waiter.client_device;
  if (waiter.binds != nullptr || waiter.request.before_context || waiter.request.for_context) {
    RecordEndOfWait(EventKind::kAdmit, waiter);
  }
  if (waiter.binds != nullptr) {
    Bind(state_, *waiter.binds, client_device.device);
    return bound_.push_back(&waiter);
  }
  if (waiter.request.before_context) {
    charges_.JoinDevice(client_device);
    return Close(waiter, core::Grant{client_device.device});
  }
  if (waiter.request.for_context) {
    unmanaged_.KeepRoomForContext(client_device.device, PeerOf(*client_device.client).pid);
    segment_cache_.MakeRoom(client_device.device, *waiter.account);
    return Close(waiter, core::Grant{client_device.device});
  }
  waiter.admitted = state_.now;
  waiter.size_before = SizeOf(client_device);
  if (waiter.served_since != kNever) *waiter.served_for += state_.now - waiter.served_since;
  // If the driver fails it, the request is judged afresh.
  waiter.served_since = waiter.deadlocked_since = kNever;
  waiter.forced = waiter.drains = false;
  const bool reservation = waiter.request.kind == ChargeKind::kReservation;
  if (reservation) {
    waiter.charges = {{ChargeId{state_.NextId()}, ChooseStep(waiter)}};
  } else if (waiter.request.chunks.empty()) {
    ChooseSegments(waiter);
  } else {
    ChooseChunks(waiter);
  }
  std::vector<NewSegment> missing;
  for (const GrantedCharge& charge : waiter.charges) {
    if (IsNew(charge)) missing.push_back({charge.memory, charge.size});
  }
  if (!missing.empty()) {
    // The pool counts a lazy segment as live already.
    const Bytes added = Raw(waiter.request.target) != 0 ? Bytes() : SumOf(waiter.charges);
    segment_cache_.Miss(client_device, missing.size(), added);
  }
  charges_.Take(client_device, SumOf(waiter.charges));

  // A reservation's room may be that of segments which the driver has yet to take back.
  if (missing.empty() && !(reservation && segment_cache_.Releasing(client_device.device)))
    return Complete(waiter);
  waiter.order = OrderId{state_.NextId()};
  orders_.emplace(waiter.order, &waiter);
  state_.effects.Create(client_device.device, waiter.order, missing, waiter.request.backing);
}

Bytes Grants::ChooseStep(const Waiter& waiter) {
  Bytes excess = waiter.request.preferred - waiter.total;
  if (excess.zero() || waiter.restores) return waiter.total;
  excess = std::min(excess, RoundDown(queue_.obstacles().SpareFor(waiter), kSegmentUnit));
  Bytes rise = waiter.total;
  Bytes unused;  // The guarantees below a level that the request leaves unused.
  for (const Account* level = waiter.account; level != nullptr; level = level->parent()) {
    // What nobody has asked for must not start a burst.
    if (level->has_declared_peak() && level->inner_claims() + rise <= level->guarantee()) {
      excess = std::min(excess, unused + (level->guarantee() - level->inner_claims() - rise));
    }
    unused += level->claim() - level->inner_claims() - rise;
    rise -= level->claim() - level->inner_claims();
  }
  const Bytes step = waiter.total + excess;
  return excess.zero() || queue_.obstacles().IsSafe(waiter, step) ? step : waiter.total;
}

Bytes Grants::SpareForMore(const Waiter& waiter) {
  return waiter.driver_refusal ? Bytes() : queue_.obstacles().SpareFor(waiter);
}

void Grants::ChooseSegments(Waiter& waiter) {
  ClientDeviceState& client_device = *waiter.client_device;
  const uint32_t count = waiter.request.count;
  const Bytes least = RoundUp(waiter.request.size, kSegmentUnit);
  Bytes spare = SpareForMore(waiter);
  Bytes each =
      count == 1 ? std::max(least, RoundUp(waiter.request.preferred, kSegmentUnit)) : least;
  while (each - least > spare) each = std::max(least, RoundDown(Half(each), kSegmentUnit));
  // A larger idle segment may stand in, if it wastes no more than it serves. A burster's peak
  // counts what it asks for, so it gets only that, and so does a client that says what it prefers.
  const bool exact = DomainStateOf(client_device).pool.empty() ||
                     BursterOver(client_device.account) != nullptr ||
                     !waiter.request.preferred.zero();
  spare = std::min(spare, exact ? each - least : each * count * 2 - waiter.total);
  if (!spare.zero() && !queue_.obstacles().IsSafe(waiter, waiter.total + spare)) {
    each = least;
    spare = Bytes();
  }
  spare -= each - least;

  while (waiter.charges.size() < count) {
    spare -= AddSegment(waiter, each, each + std::min(each, spare)) - each;
  }
}

void Grants::ChooseChunks(Waiter& waiter) {
  const std::vector<Bytes>& chunks = waiter.request.chunks;
  const Bytes most = waiter.total + SpareForMore(waiter);
  size_t count = waiter.request.count;
  Bytes total = waiter.total;
  while (count < chunks.size() && total + chunks[count] <= most) total += chunks[count++];
  if (total > waiter.total && !queue_.obstacles().IsSafe(waiter, total))
    count = waiter.request.count;
  for (size_t index = 0; index < count; ++index) AddSegment(waiter, chunks[index], chunks[index]);
}

Bytes Grants::AddSegment(Waiter& waiter, Bytes size, Bytes most) {
  const ChargeId id{state_.NextId()};
  const ChargeRequest& request = waiter.request;
  const auto idle = request.to_share
                        ? std::nullopt
                        : segment_cache_.Take(*waiter.client_device, request.backing, size, most);
  waiter.charges.push_back({id, idle ? idle->size : size, idle ? idle->memory : id});
  return waiter.charges.back().size;
}

void Grants::OnCreated(OrderId order, const absl::Status& result) {
  const auto found = orders_.find(order);
  if (found == orders_.end()) return;
  Waiter& waiter = *found->second;
  if (result.ok()) {
    orders_.erase(found);
    return Complete(waiter);
  }
  const DeviceIndex device = waiter.client_device->device;
  RollBack(waiter, false);
  if (!absl::IsResourceExhausted(result)) {
    return Close(waiter,
                 absl::InternalError(absl::StrFormat("device %d could not allocate %s: %s", device,
                                                     FormatBytes(waiter.total), result.message())));
  }
  OnDriverFull(waiter, std::string(result.message()));
  queue_.Add(waiter);
}

// Something outside the ledger has the room. Take a sample to find out what, lower the capacity in
// case that shows nothing, and give the driver all idle segments.
void Grants::OnDriverFull(Waiter& waiter, std::string message) {
  const DeviceIndex device = waiter.client_device->device;
  waiter.driver_refusal = {state_.devices[device].driver_frees,
                           state_.now + state_.settings.timing.driver_retry, std::move(message)};
  waiter.sample = unmanaged_.Refresh(device);
  // A context that the ledger has no room for causes reclaim anyway.
  if (RoomAt(state_.devices[device].account) >= waiter.total) {
    unmanaged_.LowerCapacityBriefly(device);
  }
  segment_cache_.Empty(device);
}

void Grants::RecallOrders(DeviceIndex device) {
  for (const auto& [call, waiter] : waiters_) {
    if (Raw(waiter->order) == 0 || waiter->client_device->device != device) continue;
    RollBack(*waiter, true);
    queue_.Add(*waiter);
  }
}

void Grants::Complete(Waiter& waiter) {
  ClientDeviceState& client_device = *waiter.client_device;
  Client& client = *client_device.client;
  const ChargeRequest& request = waiter.request;
  const Bytes added = SumOf(waiter.charges);
  if (Raw(request.target) != 0) {
    Charge& charge = client.charges.at(request.target);
    charge.backing = request.backing;
    state_.changes.charges.emplace_back(client.id, request.target);
    charges_.Fill(client_device, charge, waiter.charges.front());
    waiter.charges = {{request.target, charge.size, charge.memory}};
    if (request.kind == ChargeKind::kReservation) {
      state_.KeepReceipt(client, request.id, {Receipt::Kind::kGrown, Raw(request.target), added});
    }
  } else {
    for (const GrantedCharge& granted : waiter.charges) {
      // A client that prefers more means to use it, so that is no padding.
      const Bytes wanted =
          request.chunks.empty() ? std::max(request.size, request.preferred) : granted.size;
      charges_.Register(client_device, granted.id,
                        {.kind = request.kind,
                         .device = client_device.device,
                         .size = granted.size,
                         .requested = std::min(granted.size, wanted),
                         .memory = granted.memory,
                         .request = request.id,
                         .backing = request.backing});
    }
    if (Raw(request.id) != 0) {
      const auto count = static_cast<uint32_t>(waiter.charges.size());
      client.grants[request.id] = {waiter.charges.front().id, count, count};
    }
  }
  if (request.kind == ChargeKind::kReservation && added > request.size) {
    const ChargeId id = waiter.charges.front().id;
    charges_.SetSlack(client, id, client.charges.at(id).slack + (added - request.size));
  }
  if (request.kind == ChargeKind::kReservation) OnReserved(waiter, added);
  recorder_.Granted(client_device, added, waiter.charges.front().id, waiter.asked, waiter.admitted,
                    waiter.causes.Longest(waiter.admitted));
  Close(waiter, core::Grant{client_device.device, std::move(waiter.charges), added});
}

void Grants::OnReserved(const Waiter& waiter, Bytes added) {
  ClientDeviceState& client_device = *waiter.client_device;
  std::optional<Duration> waited = waiter.served_for;
  if (waiter.restores) {
    reclaimer_.spills().OnRestoreGranted(client_device, added);
    waited = waited.value_or(Duration());
  }
  if (waiter.movable) {
    OnGranted(state_, client_device, waiter.place, waiter.size_before, waited);
  } else {
    client_device.spill.unmovable += waiter.total;
  }
  if (waiter.restores) return;
  client_device.grew_since_lending = true;
  if (waiter.total > client_device.account.lent()) client_device.grew_at = state_.now;
  charges_.SetLent(client_device, client_device.account.lent() - waiter.total);
}

void Grants::RollBack(Waiter& waiter, bool created) {
  ClientDeviceState& client_device = *waiter.client_device;
  orders_.erase(std::exchange(waiter.order, OrderId{}));
  const std::vector<GrantedCharge> charges = std::exchange(waiter.charges, {});
  charges_.GiveBack(client_device, SumOf(charges));
  recorder_.HeldBytesFell(client_device);
  for (const GrantedCharge& charge : charges) {
    if (IsNew(charge)) {
      if (created) segment_cache_.Release(client_device.device, charge.memory, charge.size);
    } else if (Raw(charge.memory) != 0) {
      segment_cache_.Put(
          *client_device.client->domain, client_device.device,
          {charge.memory, charge.size, PeerOf(*client_device.client).uid, waiter.request.backing});
    }
  }
}

void Grants::Refuse(Waiter& waiter) {
  if (waiter.request.only_if_room) return Close(waiter, core::Grant{waiter.client_device->device});
  if (!waiter.request.cannot_wait.ok()) return Close(waiter, waiter.request.cannot_wait);
  if (waiter.movable) OnRefused(state_, *waiter.client_device);
  Diagnosis refusal = Diagnose(state_, reclaimer_, waiter);
  const FailureId id = recorder_.Failure(*waiter.client_device, refusal.failure,
                                         waiter.request.has_callback, state_.now - waiter.asked);
  state_.KeepReceipt(*waiter.client_device->client, waiter.request.id,
                     {.kind = Receipt::Kind::kRefused, .arrival = waiter.arrival});
  std::string message = FormatRefusal(AsSeenBy(PeerOf(*waiter.client_device->client), refusal));
  Close(waiter, Refusal{refusal.failure, std::move(message), id});
  refusal_history_.Add(std::move(refusal));
}

void Grants::RecordEndOfWait(EventKind kind, const Waiter& waiter) {
  if (!waiter.announced) return;
  recorder_.WaitEnded(kind, *waiter.client_device, waiter.total, waiter.asked,
                      waiter.causes.Longest(state_.now));
}

void Grants::Close(Waiter& waiter, Answer answer) {
  const CallId call = waiter.call;
  std::erase(waiter.client_device->client->waiters, &waiter);
  waiters_.erase(call);
  state_.Reply(call, std::move(answer));
}

}  // namespace mb::core
