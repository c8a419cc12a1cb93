#include "daemon/core/explain/diagnosis.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_join.h"
#include "daemon/core/admission/job_binding.h"
#include "daemon/core/memory/unmanaged_memory.h"
#include "daemon/core/model/access.h"
#include "daemon/core/model/allotments.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::core {
namespace {

constexpr size_t kNamedHolders = 4;
constexpr size_t kNamedBuffers = 3;
constexpr size_t kNamedOutsiders = 3;
constexpr size_t kNamedAsks = 5;

AllocationDomain Identify(const Domain& domain) {
  return {domain.settings.kind, domain.id, domain.generation, std::nullopt, domain.name};
}

void CollectHolders(const Account& account, std::vector<const ClientDeviceState*>& holders) {
  for (const Account* child : account.children()) {
    if (child->held().zero()) continue;
    child->client_device() != nullptr ? holders.push_back(child->client_device())
                                      : CollectHolders(*child, holders);
  }
}

// Why none of the holder's movable memory is being spilled. Empty if there is no such reason.
std::string WhyNotSpilling(const CoreState& state, const Reclaimer& reclaimer,
                           const ClientDeviceState& holder, const Waiter& waiter) {
  const SpillState& spill = holder.spill;
  if (spill.movable.zero() || !MaySpill(state, *holder.client)) return "";
  if (IsSilent(spill)) return kDoesNotAnswer;
  if (spill.ask) return "";
  if (spill.failures > 0 && spill.outcome == SpillOutcome::kHostFull) {
    return "the host, or its cgroup, has too little memory";
  }
  if (spill.failures > 0 && spill.outcome == SpillOutcome::kFailed) return "its last spill failed";
  if (reclaimer.spills().AboveMins(holder, waiter.domain).zero()) return "it is within a min";
  const bool busy = spill.failures > 0 && spill.outcome == SpillOutcome::kBusy;
  return busy || spill.idle_since == kNever ? "it is busy" : "";
}

void DescribeSpilling(const CoreState& state, const Reclaimer& reclaimer,
                      const ClientDeviceState& holder, const Waiter& waiter, Holder& out) {
  out.spilled = holder.account.spilled();
  if (&holder == waiter.client_device || CountsSpilled(*waiter.obstacle.limit)) return;
  out.unspilled = out.bytes;
  out.why_unspilled = WhyNotSpilling(state, reclaimer, holder, waiter);
  if (!out.why_unspilled.empty()) return;
  Unmovable unmovable = UnmovableOf(state, holder);
  out.unspilled = unmovable.bytes;
  out.why_unspilled = std::move(unmovable.why);
}

std::string NameToResume(const Client& client) {
  std::string name = std::to_string(PeerOf(client).pid);
  for (const Domain* job = client.domain; job->job; job = job->parent) {
    if (job->suspended) name = job->name;
  }
  return name;
}

// Whether `test` holds for the job of `client`, or for a job over it.
template <typename Test>
bool AnyJobOver(const Client& client, Test test) {
  const Domain* level = client.domain;
  while (level->job && !test(*level)) level = level->parent;
  return level->job;
}

bool HasPeak(const ClientDeviceState& client_device) {
  return client_device.account.has_declared_peak() ||
         AnyJobOver(*client_device.client, [&](const Domain& job) {
           return job.per_device[client_device.device].account.has_declared_peak();
         });
}

void ListHolders(const CoreState& state, const Reclaimer& reclaimer, const Waiter& waiter,
                 Diagnosis& out) {
  const Account& limit = *waiter.obstacle.limit;
  std::vector<const ClientDeviceState*> holders;
  CollectHolders(limit, holders);
  const size_t named = std::min(holders.size(), kNamedHolders);
  std::partial_sort(holders.begin(), holders.begin() + static_cast<ptrdiff_t>(named), holders.end(),
                    [](const ClientDeviceState* a, const ClientDeviceState* b) {
                      return std::pair(b->account.held(), a->client->id) <
                             std::pair(a->account.held(), b->client->id);
                    });
  out.other_holders = holders.size() - named;
  holders.resize(named);
  for (const ClientDeviceState* client_device : holders) {
    out.holders.push_back(HolderFor(*client_device->client, client_device->account.held()));
    if (state.devices[client_device->device].spillers.empty()) continue;
    DescribeSpilling(state, reclaimer, *client_device, waiter, out.holders.back());
  }
}

void ListBuffers(const CoreState& state, const Device& device, const Account& limit,
                 const Peer& requester, Diagnosis& out) {
  if (limit.shared().zero()) return;
  std::vector<const SharedBuffer*> all;
  for (const auto& [id, buffer] : device.buffers) {
    if (!buffer->sealed->charged.zero() && AccountOf(*buffer).IsWithin(limit))
      all.push_back(buffer);
  }
  std::vector<const SharedBuffer*> largest(std::min(all.size(), kNamedBuffers));
  std::partial_sort_copy(all.begin(), all.end(), largest.begin(), largest.end(),
                         [](const SharedBuffer* a, const SharedBuffer* b) {
                           return std::pair(b->sealed->charged, a->key) <
                                  std::pair(a->sealed->charged, b->key);
                         });
  out.other_buffers = limit.shared();
  for (const SharedBuffer* buffer : largest) {
    const bool visible = CheckMayOpen(state, *buffer, requester).ok();
    out.buffers.push_back({visible ? buffer->name : "", buffer->domain->name,
                           buffer->sealed->charged, buffer->uses.size()});
    out.other_buffers -= buffer->sealed->charged;
  }
}

void ListAsks(const CoreState& state, const Reclaimer& reclaimer, const Waiter& waiter,
              Diagnosis& out) {
  const Domain* limited = waiter.obstacle.limit->domain();
  std::vector<const AskRecord*> asks;
  for (const AskRecord& ask : reclaimer.pressure().asks(waiter.client_device->device)) {
    // An ask for idle memory stands, but a callback's old answer says nothing about this request.
    if (ask.kind == PressureKind::kCallback &&
        ask.at + state.settings.timing.callback_history < waiter.arrival) {
      continue;
    }
    if (limited != nullptr && !IsInDomain(ask.domain, limited->name)) continue;
    // That the requester had nothing to give to itself is no news.
    if (ask.pid == PeerOf(*waiter.client_device->client).pid && ask.answered && ask.given.zero()) {
      continue;
    }
    asks.push_back(&ask);
    out.given_back += ask.given;
  }
  out.earlier_asks = asks.size() - std::min(asks.size(), kNamedAsks);
  out.asks.reserve(asks.size() - out.earlier_asks);
  for (size_t index = out.earlier_asks; index < asks.size(); ++index) {
    out.asks.push_back(*asks[index]);
  }
}

void DescribeDevice(const Device& device, Diagnosis& out) {
  const DeviceAccount& root = device.account;
  if (root.max() >= root.budget() && out.failure.reason != FailureReason::kDriver) return;
  out.contexts = root.context_size() * root.reserved_contexts();
  for (const ProcessUse& use : EstimateUnmanagedByProcess(device)) {
    UnmanagedPart& part = use.domain.empty() ? out.outside : out.uncharged;
    part.bytes += use.bytes;
    if (part.largest.size() == kNamedOutsiders) continue;
    part.largest.push_back({.pid = use.pid, .domain = use.domain, .bytes = use.bytes});
  }
  out.outside.bytes = device.unmanaged - out.uncharged.bytes;
}

}  // namespace

Diagnosis Diagnose(const CoreState& state, const Reclaimer& reclaimer, const Waiter& waiter) {
  const ClientDeviceState& client_device = *waiter.client_device;
  const Client& client = *client_device.client;
  const Device& device = state.devices[client_device.device];
  const Obstacle& obstacle = waiter.obstacle;
  const Account& limit = *obstacle.limit;
  const bool permanent = obstacle.reason == FailureReason::kNeverFits;
  const bool binds = waiter.binds != nullptr;
  const LimitDeficit deficit = binds ? FindDeficitToBind(state, *waiter.binds, client_device.device)
                                     : FindDeficit(*waiter.account, waiter.total);
  const Account& own = DomainStateOf(client_device).account;
  const Domain& own_domain = binds ? *waiter.binds : *client.domain;

  Diagnosis out{.client = client.id,
                .requester = HolderFor(client, waiter.total),
                .at = state.now,
                .waited = state.now - waiter.arrival,
                .held_for_peaks = IsHeldForPeaks(state, waiter),
                .at_max = DomainAtMax(waiter) != nullptr,
                .binds = binds,
                .for_context = waiter.request.for_context,
                .restores = waiter.restores,
                .spilling = IsUnderWay(client_device.spill),
                .prospect = waiter.prospect,
                .budget = device.spec.budget,
                .limit_is_job = limit.domain() != nullptr && limit.domain()->job,
                .limit_made_by_run = limit.domain() != nullptr && limit.domain()->made_by_run,
                .in_library_job = own_domain.job && !own_domain.made_by_run,
                .limit_is_allotment = limit.domain() != nullptr && IsAllotted(*limit.domain()),
                .by_operator = PeerOf(client).admin,
                .movable = waiter.movable,
                .no_spill = AnyJobOver(client, [](const Domain& job) { return job.no_spill; }),
                .has_peak = HasPeak(client_device)};
  FailureInfo& failure = out.failure = {
      .device = client_device.device,
      .reason = obstacle.reason,
      .requested = waiter.request.bind_only || binds ? waiter.total : Requested(waiter.request),
      .callback_attempt = waiter.request.callback_attempt,
      .trim_retry_count = waiter.request.trim_retry_count,
      .pool_usage = PoolUsage{own.held() + own.cached(), own.peak_with_cached(), own.held(),
                              own.peak_held()}};
  if (limit.domain() != nullptr) {
    failure.source = SourceOf(limit.domain()->settings.kind);
    failure.allocation_domain = Identify(*limit.domain());
    out.outer_cap = CapOf(*limit.parent());
    out.barred = !limit.domain()->per_device[client_device.device].allowed;
    if (const Domain* pinned = out.barred ? FindPinnedToAbsentDevice(*limit.domain()) : nullptr) {
      out.absent_devices = absl::StrJoin(pinned->settings.absent_devices, ",");
    }
  } else if (!permanent) {
    DescribeDevice(device, out);
  }
  if (obstacle.reason == FailureReason::kSuspended) {
    out.suspended = NameToResume(client);
    return out;
  }
  if (obstacle.reason == FailureReason::kUnhealthy) out.detail = device.unhealthy;
  if (obstacle.reason == FailureReason::kUnhealthy || obstacle.reason == FailureReason::kFrozen) {
    return out;
  }

  failure.limit = permanent && limit.domain() == nullptr ? device.spec.budget : limit.max();
  if (permanent) {
    failure.shortfall = obstacle.shortfall;
    const Bytes taken = obstacle.shortfall + *failure.limit - waiter.total;
    out.guaranteed = std::min(taken, limit.child_guarantees());
    if (out.guaranteed.zero() && limit.domain() == nullptr) out.contexts = taken;
    return out;
  }
  if (deficit.limit == &limit) failure.shortfall = deficit.shortfall;
  if (obstacle.reason == FailureReason::kNoRoom || obstacle.reason == FailureReason::kDeadlock) {
    if ((!limit.spilled().zero() && !obstacle.may_be_stale) || !failure.shortfall) {
      failure.shortfall = obstacle.shortfall;
    }
  }
  if (obstacle.reason == FailureReason::kDriver) out.detail = waiter.driver_refusal->message;
  out.guaranteed = limit.inner_claims() - limit.held();
  out.blocker = FindAhead(state, waiter);
  if (CountsSpilled(limit)) out.job_spilled = limit.spilled();
  out.obstruction = FindObstruction(waiter);
  out.outranked = IsOutranked(waiter, out.obstruction);
  out.may_outrank = binds && out.obstruction &&
                    (out.by_operator || HighestPriorityFor(state, own_domain, PeerOf(client)) >
                                            out.obstruction->priority);
  if (waiter.prospect == SpillProspect::kHostFull) {
    out.host_used = HostUseOf(state).committed;
    out.host_budget = state.settings.spill.host_budget;
  }
  ListHolders(state, reclaimer, waiter, out);
  ListBuffers(state, device, limit, PeerOf(client), out);
  ListAsks(state, reclaimer, waiter, out);
  return out;
}

Culprit CulpritOf(const Diagnosis& diagnosis) {
  const std::optional<Obstruction>& obstruction = diagnosis.obstruction;
  if (obstruction && obstruction->kind >= Obstruction::kLent) return Culprit::kWorkingSet;
  const Bytes held = obstruction ? obstruction->who.bytes : Bytes();
  const Bytes shared = diagnosis.buffers.empty() ? Bytes() : diagnosis.buffers.front().bytes;
  const Bytes outside = diagnosis.outside.bytes;
  // The driver itself uses a little, which is to blame only if the request would fit without it.
  if (outside > std::max({held, shared, diagnosis.guaranteed}) &&
      outside >= diagnosis.failure.shortfall) {
    return Culprit::kOutside;
  }
  if (shared > held) return Culprit::kSharedBuffer;
  return obstruction ? Culprit::kHolder : Culprit::kNone;
}

Diagnosis AsSeenBy(const Peer& requester, Diagnosis diagnosis) {
  diagnosis.for_requester = true;
  if (requester.listener_domain.empty()) return diagnosis;
  for (Holder& holder : diagnosis.holders) HideFrom(requester, holder);
  for (HeldBuffer& buffer : diagnosis.buffers) {
    if (!IsInDomain(buffer.domain, requester.listener_domain)) buffer.domain.clear();
  }
  if (diagnosis.blocker) HideFrom(requester, *diagnosis.blocker);
  if (diagnosis.obstruction) HideFrom(requester, diagnosis.obstruction->who);
  diagnosis.uncharged.largest.clear();
  diagnosis.outside.largest.clear();
  return diagnosis;
}

Diagnosis DiagnoseReportedFailure(const CoreState& state, const Client& client,
                                  FailureInfo failure) {
  const std::optional<uint64_t> member =
      failure.allocation_domain ? failure.allocation_domain->member_id : std::nullopt;
  failure.source = SourceOf(client.domain->settings.kind);
  failure.reason = FailureReason::kMemberLimit;
  failure.callback_attempt = std::max(failure.callback_attempt, 1U);
  failure.allocation_domain = Identify(*client.domain);
  failure.allocation_domain->member_id = member;
  return {.client = client.id,
          .requester = HolderFor(client, failure.requested),
          .failure = failure,
          .at = state.now};
}

void RefusalHistory::Add(Diagnosis refusal) {
  const ClientId client = refusal.client;
  if (const auto earlier = latest_.find(client); earlier != latest_.end()) {
    refusals_.erase(earlier->second);
  } else if (refusals_.size() == kKept) {
    latest_.erase(refusals_.begin()->second.client);
    refusals_.erase(refusals_.begin());
  }
  latest_[client] = ++added_;
  refusals_.emplace(added_, std::move(refusal));
}

}  // namespace mb::core
