#include "daemon/server/services/admin_service.h"

#include <unistd.h>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/model/access.h"
#include "daemon/server/config/domain_loader.h"
#include "daemon/server/services/answer_once_stored.h"
#include "daemon/server/services/operator_calls.h"

namespace mb::server {
namespace {

constexpr Duration kDefaultGrace = std::chrono::seconds(5);
constexpr size_t kEventsPerMessage = 256;

absl::StatusOr<RingKind> RingOf(v1::RingKind wire) {
  if (!v1::RingKind_IsValid(wire)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d is not a kind of ring; use FAILURES or ACTIVITY", wire));
  }
  return wire == v1::RING_KIND_ACTIVITY ? RingKind::kActivity : RingKind::kFailures;
}

void SendEvents(Call& call, const std::vector<Event>& events, uint64_t lost) {
  v1::ReadEventsResponse response;
  for (const Event& event : events) *response.add_events() = mb::ToWire(event);
  response.set_lost(lost);
  call.Send(response);
}

// Only operators may see which users and groups a domain lists.
void HideLists(v1::Domain& domain) {
  domain.mutable_settings()->clear_users();
  domain.mutable_settings()->clear_groups();
  for (v1::Override& entry : *domain.mutable_overrides()) {
    if (entry.key() == state::kUsersKey || entry.key() == state::kGroupsKey) {
      entry.clear_configured();
    }
  }
}

// Those of `name` and its ancestors that do not exist, parents first.
std::vector<std::string> MissingDomains(const core::Broker& broker, const std::string& name) {
  std::vector<std::string> missing;
  for (std::string level = name;
       !level.empty() && absl::IsNotFound(broker.FindDomain(level).status());
       level = core::ParentName(level)) {
    missing.insert(missing.begin(), level);
  }
  return missing;
}

}  // namespace

void AdminService::AddTo(Routes& routes) {
  routes.Add(this, &AdminService::GetStatus);
  routes.Add(this, &AdminService::ListDomains);
  routes.Add(this, &AdminService::SetDomain);
  routes.Add(this, &AdminService::RemoveDomain);
  routes.Add(this, &AdminService::FreezeDomain);
  routes.Add(this, &AdminService::GetRingBounds);
  routes.Add(this, &AdminService::ReadEvent);
  routes.Add(this, &AdminService::ReadEvents);
  routes.Add(this, &AdminService::Explain);
  routes.Add(this, &AdminService::Evict);
  routes.Add(this, &AdminService::Suspend);
  routes.Add(this, &AdminService::Resume);
}

bool AdminService::Reply(core::CallId id, const core::Answer& answer) {
  const auto pending = suspensions_.extract(id);
  if (pending.empty()) return false;
  if (const auto* error = std::get_if<absl::Status>(&answer)) {
    pending.mapped()->Finish(*error);
  } else {
    pending.mapped()->Send(ToWire(std::get<core::Suspended>(answer)));
  }
  return true;
}

absl::Status AdminService::GetStatus(const CallPtr& call, const v1::GetStatusRequest& wire) {
  const auto answer = [this, call] { call->Send(StatusFor(call->identity().peer)); };
  wire.skip_reports() ? answer() : streams_.CollectReports(answer);
  return absl::OkStatus();
}

absl::Status AdminService::ListDomains(const Identity& identity,
                                       const v1::ListDomainsRequest& /*wire*/,
                                       v1::ListDomainsResponse& response) {
  for (const core::DomainInfo& domain : broker_.ListDomains()) {
    v1::Domain& wire = *response.add_domains() = ToWire(domain, domains_.NotesOn(domain));
    if (!identity.peer.admin) HideLists(wire);
  }
  for (const std::string& name : domains_.Removed()) response.add_removed(name);
  return absl::OkStatus();
}

absl::Status AdminService::SetDomain(const CallPtr& call, const v1::SetDomainRequest& wire) {
  const core::Peer& peer = call->identity().peer;
  MB_RETURN_IF_ERROR(CheckOperator(peer, "change domains"));
  MB_ASSIGN_OR_RETURN(const core::DomainChange change, FromWire(wire.settings(), broker_));
  const std::vector<std::string> created = MissingDomains(broker_, wire.name());
  MB_ASSIGN_OR_RETURN(const core::DomainInfo domain, domains_.Set(wire.name(), change));
  LogChange(peer, "set", domain.name);
  v1::SetDomainResponse response;
  *response.mutable_domain() = ToWire(domain, domains_.NotesOn(domain));
  for (const std::string& name : created) response.add_created(name);
  for (const std::string& job : LogOutrankedJobs(domains_)) response.add_outranked_jobs(job);
  AnswerOnceStored(store_, call, std::move(response));
  return absl::OkStatus();
}

absl::Status AdminService::RemoveDomain(const CallPtr& call, const v1::RemoveDomainRequest& wire) {
  const core::Peer& peer = call->identity().peer;
  MB_RETURN_IF_ERROR(CheckOperator(peer, "remove domains"));
  MB_RETURN_IF_ERROR(listeners_.CheckNoneFor(wire.name()));
  MB_RETURN_IF_ERROR(domains_.Remove(wire.name()));
  LogChange(peer, "removed", wire.name());
  LogOutrankedJobs(domains_);
  AnswerOnceStored(store_, call, v1::RemoveDomainResponse());
  return absl::OkStatus();
}

absl::Status AdminService::FreezeDomain(const CallPtr& call, const v1::FreezeDomainRequest& wire) {
  const core::Peer& peer = call->identity().peer;
  MB_RETURN_IF_ERROR(CheckOperator(peer, "freeze or thaw domains"));
  MB_RETURN_IF_ERROR(domains_.Freeze(wire.name(), wire.frozen()));
  LogChange(peer, wire.frozen() ? "froze" : "thawed", wire.name());
  AnswerOnceStored(store_, call, v1::FreezeDomainResponse());
  return absl::OkStatus();
}

absl::Status AdminService::GetRingBounds(const Identity& /*identity*/,
                                         const v1::GetRingBoundsRequest& wire,
                                         v1::RingBounds& response) {
  MB_ASSIGN_OR_RETURN(const EventRing* ring, FindRing(wire.ring(), wire.device()));
  const RingBounds bounds = ring->bounds();
  response.set_capacity(bounds.capacity);
  if (bounds.first_available) response.set_first_available_sequence(*bounds.first_available);
  response.set_next_sequence(bounds.next_sequence);
  if (const uint64_t first = bounds.first_available.value_or(1); first > 1) {
    const std::optional<uint64_t> wall_ns = ring->Read(first).event.wall_ns;
    if (wall_ns) response.set_complete_since_ns(*wall_ns);
  }
  return absl::OkStatus();
}

absl::Status AdminService::ReadEvent(const Identity& identity, const v1::ReadEventRequest& wire,
                                     v1::ReadEventResponse& response) {
  MB_ASSIGN_OR_RETURN(const EventRing* ring, FindRing(wire.ring(), wire.device()));
  if (wire.sequence() == 0) {
    return absl::InvalidArgumentError("there is no sequence 0; sequences start at 1");
  }
  const RingRead read = ring->Read(wire.sequence());
  response.set_state(static_cast<v1::ReadState>(read.state));
  if (read.state != ReadState::kAvailable) return absl::OkStatus();
  if (!MaySee(identity.peer, read.event)) {
    return CheckOperator(identity.peer, "read another user's record");
  }
  *response.mutable_event() = mb::ToWire(read.event);
  return absl::OkStatus();
}

absl::Status AdminService::ReadEvents(const CallPtr& call, const v1::ReadEventsRequest& wire) {
  EventLog::Query query{.since = wire.since(),
                        .follow = wire.follow(),
                        .batch = kEventsPerMessage,
                        .send = SendEvents};
  MB_ASSIGN_OR_RETURN(query.ring, RingOf(wire.ring()));
  if (!wire.device().empty()) {
    MB_ASSIGN_OR_RETURN(query.device, broker_.FindDevice(wire.device()));
  }
  return events_.Stream(call, query);
}

absl::Status AdminService::Explain(const Identity& identity, const v1::ExplainRequest& wire,
                                   v1::ExplainResponse& response) {
  const core::Peer& peer = identity.peer;
  MB_ASSIGN_OR_RETURN(const core::Explanation explanation,
                      broker_.Explain(FromWire(wire.subject()),
                                      peer.admin ? std::nullopt : std::optional(peer.uid)));
  response.set_waiting(explanation.waiting);
  response.set_pid(explanation.pid);
  response.set_domain(explanation.domain);
  if (explanation.for_memory) *response.mutable_failure() = mb::ToWire(explanation.failure);
  for (const std::string& line : explanation.lines) response.add_lines(Printable(line));
  return absl::OkStatus();
}

absl::Status AdminService::Evict(const CallPtr& call, const v1::EvictRequest& wire) {
  const core::Peer& actor = call->identity().peer;
  MB_RETURN_IF_ERROR(CheckOperator(actor, "evict processes"));
  MB_ASSIGN_OR_RETURN(const std::vector<core::ProcessId> targets,
                      broker_.Evict(FromWire(wire.subject()), actor));
  const Duration grace = wire.has_grace_ms() ? FromMilliseconds(wire.grace_ms()) : kDefaultGrace;
  evictor_.Evict(targets, grace, actor, [call](const absl::StatusOr<std::vector<uint32_t>>& pids) {
    if (!pids.ok()) return call->Finish(pids.status());
    v1::EvictResponse response;
    response.mutable_pids()->Add(pids->begin(), pids->end());
    call->Send(response);
  });
  return absl::OkStatus();
}

absl::Status AdminService::Suspend(const CallPtr& call, const v1::SuspendRequest& wire) {
  const core::CallId id = NewCallId();
  suspensions_.emplace(id, call);
  call->OnAbandoned([this, id] { broker_.Cancel(id); });
  broker_.Suspend(id, FromWire(wire.subject()), call->identity().peer);
  return absl::OkStatus();
}

absl::Status AdminService::Resume(const Identity& identity, const v1::ResumeRequest& wire,
                                  v1::ResumeResponse& response) {
  MB_ASSIGN_OR_RETURN(const core::Resumed resumed,
                      broker_.Resume(FromWire(wire.subject()), identity.peer));
  response.set_job(resumed.job);
  response.set_was_suspended(resumed.was_suspended);
  return absl::OkStatus();
}

v1::GetStatusResponse AdminService::StatusFor(const core::Peer& reader) const {
  v1::GetStatusResponse response;
  response.set_daemon_version(MEMBROKER_VERSION);
  response.set_daemon_pid(getpid());
  broker_.FillStatus(response);
  DeviceIndex index = 0;
  for (v1::DeviceStatus& status : *response.mutable_devices()) {
    *status.mutable_device() = devices_.description(index);
    for (v1::ClientStatus& client : *status.mutable_clients())
      AddOrHideDetails(reader, index, client);
    ++index;
  }
  return response;
}

void AdminService::AddOrHideDetails(const core::Peer& reader, DeviceIndex device,
                                    v1::ClientStatus& client) const {
  if (!core::MaySeeDetails(reader, client.uid(), client.domain())) {
    client.clear_command();
  } else if (const v1::ClientReport* report = streams_.ReportOf(ClientId{client.id()})) {
    v1::ClientReport& out = *client.mutable_report() = *report;
    out.clear_heaps();
    out.clear_caches();
    for (const v1::CacheReport& cache : report->caches()) {
      if (cache.device() == device) *out.add_caches() = cache;
    }
    for (const v1::HeapReport& heap : report->heaps()) {
      if (heap.device() == device) *out.add_heaps() = heap;
    }
  }
}

absl::StatusOr<const EventRing*> AdminService::FindRing(v1::RingKind kind,
                                                        const std::string& device) const {
  MB_ASSIGN_OR_RETURN(const RingKind ring, RingOf(kind));
  MB_ASSIGN_OR_RETURN(const DeviceIndex index, broker_.FindDevice(device));
  return &events_.ring(ring, index);
}

}  // namespace mb::server
