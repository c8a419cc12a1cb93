#include "daemon/server/services/broker_service.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/status/status_report.h"
#include "proto/protocols.h"

namespace mb::server {
namespace {

constexpr size_t kMaxReportBytes = size_t{1} << 20;

v1::ReserveResponse ReservationResponse(const core::Answer& answer) {
  v1::ReserveResponse response;
  if (const auto* refusal = std::get_if<core::Refusal>(&answer)) {
    *response.mutable_refusal() = ToWire(*refusal);
    return response;
  }
  const core::GrantedCharge& charge = std::get<core::Grant>(answer).charges.at(0);
  response.mutable_reservation()->set_id(Raw(charge.id));
  response.mutable_reservation()->set_size_bytes(charge.size.count());
  response.mutable_reservation()->set_added_bytes(std::get<core::Grant>(answer).added.count());
  return response;
}

v1::BindResponse BindingResponse(const core::Answer& answer) {
  v1::BindResponse response;
  if (const auto* refusal = std::get_if<core::Refusal>(&answer)) {
    *response.mutable_refusal() = ToWire(*refusal);
  }
  return response;
}

std::optional<Bytes> BytesIf(bool present, uint64_t count) {
  return present ? std::optional(Bytes(count)) : std::nullopt;
}

void SendFailure(Call& call, const std::vector<Event>& events, uint64_t lost) {
  v1::WatchFailuresResponse response;
  if (!events.empty()) *response.mutable_event() = mb::ToWire(events.front());
  response.set_lost(lost);
  call.Send(response);
}

Bytes UnusedIn(const v1::ClientReport& report, DeviceIndex device) {
  Bytes unused;
  for (const v1::CacheReport& cache : report.caches()) {
    if (cache.device() == device) unused += Bytes(cache.unused_bytes());
  }
  for (const v1::HeapReport& heap : report.heaps()) {
    if (heap.device() != device) continue;
    unused += Bytes(heap.reserved_bytes()) - Bytes(heap.used_bytes()) - Bytes(heap.graph_bytes()) -
              Bytes(heap.quarantined_bytes());
  }
  return unused;
}

}  // namespace

void BrokerService::AddTo(Routes& routes) {
  routes.Add(this, &BrokerService::Attach);
  routes.Add(this, &BrokerService::Detach);
  routes.Add(this, &BrokerService::Bind);
  routes.Add(this, &BrokerService::Allocate);
  routes.Add(this, &BrokerService::Reserve);
  routes.Add(this, &BrokerService::Shrink);
  routes.Add(this, &BrokerService::Free);
  routes.Add(this, &BrokerService::Reissue);
  routes.Add(this, &BrokerService::ReportFailure);
  routes.Add(this, &BrokerService::WatchFailures);
  routes.Add(this, &BrokerService::GetUsage);
  routes.Add(this, &BrokerService::GetCap);
  routes.Add(this, &BrokerService::DescribeWait);
  routes.Add(this, &BrokerService::BeginHold);
  routes.Add(this, &BrokerService::EndHold);
  routes.Add(this, &BrokerService::TrimPool);
  routes.Add(this, &BrokerService::Listen);
  routes.Add(this, &BrokerService::Offer);
  routes.Add(this, &BrokerService::AnswerPressure);
  routes.Add(this, &BrokerService::UpdateSpill);
  routes.Add(this, &BrokerService::Report);
}

void BrokerService::Reply(core::CallId id, const core::Answer& answer) {
  const Pending pending = std::move(pending_.at(id));
  pending_.erase(id);
  Call& call = *pending.call;
  if (const auto* error = std::get_if<absl::Status>(&answer)) return call.Finish(*error);
  switch (pending.request_kind) {
    case RequestKind::kSegments:
      call.Send(SegmentsResponse(answer));
      return;
    case RequestKind::kReissue: {
      v1::ReissueResponse response;
      *response.mutable_grant() = SegmentsResponse(answer).grant();
      call.Send(response);
      return;
    }
    case RequestKind::kReservation:
      call.Send(ReservationResponse(answer));
      return;
    case RequestKind::kBinding:
      call.Send(BindingResponse(answer));
      return;
    case RequestKind::kFree:
      call.Send(v1::FreeResponse());
      return;
    case RequestKind::kTrim:
      v1::TrimPoolResponse response;
      response.set_released_bytes(std::get<core::Released>(answer).bytes.count());
      call.Send(response);
  }
}

absl::Status BrokerService::Attach(const Identity& identity, const v1::AttachRequest& wire,
                                   v1::AttachResponse& response) {
  MB_RETURN_IF_ERROR(CheckProtocols(wire.protocols(), OwnProtocols(), MEMBROKER_VERSION));
  MB_RETURN_IF_ERROR(identity.admission_error);
  const core::ProcessId process = identity.peer.process;
  if (processes_.PidOf(process) == 0) {
    // The process's death has already been reported, so nothing would ever end such a client.
    return absl::FailedPreconditionError(absl::StrFormat(
        "process %d, which opened this connection, has exited; open a new connection",
        identity.peer.pid));
  }
  MB_ASSIGN_OR_RETURN(const core::AttachRequest request, FromWire(wire, broker_));
  core::Peer peer = identity.peer;
  peer.started = processes_.StartOf(process);
  const absl::StatusOr<core::Attachment> attachment = broker_.Attach(peer, request);
  if (request.image != 0) streams_.DropEnded(process);  // It may have revealed an exec.
  MB_RETURN_IF_ERROR(attachment.status());
  // The connection may have closed while the core had no client to tell that about.
  if (!is_connected_(process)) broker_.OnConnection(process, /*connected=*/false);

  response.set_client_id(Raw(attachment->client));
  response.set_domain(attachment->domain);
  response.set_domain_id(Raw(attachment->domain_id));
  response.set_generation(attachment->generation);
  response.set_kind(static_cast<v1::DomainKind>(attachment->kind));
  for (DeviceIndex i = 0; i < devices_.size(); ++i)
    *response.add_devices() = devices_.description(i);
  response.set_daemon_version(MEMBROKER_VERSION);
  response.set_why_no_spill(attachment->why_no_spill);
  response.set_daemon_pid(getpid());
  response.set_direct_calls(true);
  response.set_run_id(broker_.run_id());
  *response.mutable_protocols() = OwnProtocols();
  const std::chrono::milliseconds millisecond(1);
  response.mutable_timers()->set_reclaim_ms(broker_.timing().reclaim / millisecond);
  response.mutable_timers()->set_deadlock_ms(broker_.timing().deadlock / millisecond);
  return absl::OkStatus();
}

absl::Status BrokerService::Detach(const Identity& identity, const v1::DetachRequest& wire,
                                   v1::DetachResponse& /*response*/) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  MB_RETURN_IF_ERROR(broker_.Detach(caller));
  streams_.Drop(caller.client);
  events_.SendToAllSoon();
  return absl::OkStatus();
}

template <typename Request>
absl::Status BrokerService::SubmitChargeRequest(const CallPtr& call, const Request& wire,
                                                RequestKind request_kind,
                                                core::ChargeRequest request) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(call->identity(), wire.client_id()));
  MB_ASSIGN_OR_RETURN(request.device, broker_.FindDevice(wire.device()));
  request.id = RequestId{wire.request_id()};
  request.wait = FromMilliseconds(wire.attempt().wait_ms());
  request.default_wait = wire.attempt().default_wait();
  request.has_callback = wire.attempt().has_callback();
  request.callback_attempt = std::max(wire.attempt().callback_attempt(), 1U);
  request.trim_retry_count = wire.attempt().trim_retry_count();

  const core::CallId id = AddPending(call, request_kind);
  call->OnAbandoned([this, id] { broker_.Cancel(id); });
  broker_.Charge(id, caller, request);
  return absl::OkStatus();
}

absl::Status BrokerService::Allocate(const CallPtr& call, const v1::AllocateRequest& wire) {
  if (wire.lazy() && wire.resolve_id() != 0) {
    return absl::InvalidArgumentError("a request cannot have both lazy and resolve_id; set one");
  }
  MB_ASSIGN_OR_RETURN(const Backing backing, ChooseBacking(call->identity(), wire));
  return SubmitChargeRequest(
      call, wire, RequestKind::kSegments,
      {.kind = wire.lazy() ? core::ChargeKind::kLazySegment : core::ChargeKind::kSegment,
       .size = Bytes(wire.size_bytes()),
       .preferred = Bytes(wire.preferred_bytes()),
       .count = std::max(wire.count(), 1U),
       .target = ChargeId{wire.resolve_id()},
       .backing = backing,
       .only_if_room = wire.only_if_room(),
       .chunks = {wire.chunk_bytes().begin(), wire.chunk_bytes().end()},
       .to_share = wire.to_share()});
}

absl::StatusOr<Backing> BrokerService::ChooseBacking(const Identity& identity,
                                                     const v1::AllocateRequest& wire) const {
  if (!v1::Backing_IsValid(wire.backing()) || wire.backing() == v1::BACKING_AUTO) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a segment cannot have the backing %d; ask for ipc or vmm", wire.backing()));
  }
  MB_ASSIGN_OR_RETURN(const DeviceIndex index, broker_.FindDevice(wire.device()));
  const v1::Device& device = devices_.description(index);
  if (wire.backing() == v1::BACKING_VMM) {
    if (device.has_vmm()) return Backing::kVmm;
    return absl::FailedPreconditionError(
        absl::StrFormat("device %d does not support the vmm backing; ask for ipc", index));
  }
  if (device.backend() == v1::BACKEND_CUDA && processes_.HasOurPid(identity.peer.process)) {
    return SamePidError(getpid());
  }
  return Backing::kIpc;
}

absl::Status BrokerService::Reserve(const CallPtr& call, const v1::ReserveRequest& wire) {
  return SubmitChargeRequest(
      call, wire, RequestKind::kReservation,
      {.kind = core::ChargeKind::kReservation,
       .size = Bytes(wire.size_bytes()),
       .preferred = Bytes(wire.preferred_bytes()),
       .target = ChargeId{wire.reservation_id()},
       .slack = BytesIf(wire.has_slack_bytes(), wire.slack_bytes()),
       .empty = wire.empty(),
       .driver_refused = wire.driver_refused(),
       .restore_least = BytesIf(wire.has_restore_least_bytes(), wire.restore_least_bytes()),
       .movable = wire.movable(),
       .lent = BytesIf(wire.has_lent_bytes(), wire.lent_bytes())});
}

absl::Status BrokerService::Bind(const CallPtr& call, const v1::BindRequest& wire) {
  return SubmitChargeRequest(call, wire, RequestKind::kBinding,
                             {.kind = core::ChargeKind::kReservation,
                              .bind_only = true,
                              .for_context = wire.for_context() || wire.before_context(),
                              .before_context = wire.before_context()});
}

absl::Status BrokerService::Shrink(const CallPtr& call, const v1::ShrinkRequest& wire) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(call->identity(), wire.client_id()));
  MB_RETURN_IF_ERROR(broker_.Shrink(caller, RequestId{wire.request_id()},
                                    ChargeId{wire.reservation_id()}, Bytes(wire.size_bytes()),
                                    BytesIf(wire.has_slack_bytes(), wire.slack_bytes()),
                                    BytesIf(wire.has_lent_bytes(), wire.lent_bytes())));
  broker_.AfterCommit([call] { call->Send(v1::ShrinkResponse()); });
  return absl::OkStatus();
}

absl::Status BrokerService::Free(const CallPtr& call, const v1::FreeRequest& wire) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(call->identity(), wire.client_id()));
  core::FreeRequest request{.id = RequestId{wire.request_id()},
                            .unmapped = wire.unmapped(),
                            .undo = RequestId{wire.undo_request_id()}};
  for (const uint64_t id : wire.ids()) request.charges.push_back(ChargeId{id});
  broker_.Free(AddPending(call, RequestKind::kFree), caller, request);
  return absl::OkStatus();
}

absl::Status BrokerService::Reissue(const CallPtr& call, const v1::ReissueRequest& wire) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(call->identity(), wire.client_id()));
  std::vector<ChargeId> segments;
  for (const uint64_t id : wire.ids()) segments.push_back(ChargeId{id});
  broker_.Reissue(AddPending(call, RequestKind::kReissue), caller, segments);
  return absl::OkStatus();
}

absl::Status BrokerService::ReportFailure(const Identity& identity,
                                          const v1::ReportFailureRequest& wire,
                                          v1::ReportFailureResponse& /*response*/) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  core::FailureReport report{.id = RequestId{wire.request_id()},
                             .subject = FailureId{wire.failure_id()}};
  if (wire.has_failure()) report.subject = mb::FromWire(wire.failure());
  if (wire.has_action()) report.action = static_cast<FailureAction>(wire.action());
  if (wire.has_callback_generation()) report.callback_generation = wire.callback_generation();
  return broker_.ReportFailure(caller, report);
}

absl::Status BrokerService::WatchFailures(const CallPtr& call,
                                          const v1::WatchFailuresRequest& wire) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, KnownCaller(call->identity(), wire.client_id()));
  return events_.Stream(call,
                        {.ring = RingKind::kFailures,
                         .follow = true,
                         .send = SendFailure,
                         .keep_open = [this, caller] { return broker_.CheckCaller(caller).ok(); }});
}

absl::Status BrokerService::GetUsage(const Identity& identity, const v1::GetUsageRequest& wire,
                                     v1::GetUsageResponse& response) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  MB_ASSIGN_OR_RETURN(const DeviceIndex device, broker_.FindDevice(wire.device()));
  MB_ASSIGN_OR_RETURN(const core::Usage usage, broker_.GetUsage(caller, device));
  response.set_held_bytes(usage.held.count());
  response.set_peak_bytes(usage.peak.count());
  response.set_limit_bytes(usage.limit.count());
  response.set_free_bytes(usage.free.count());
  core::FillPoolReport(usage.pool, *response.mutable_pool());
  response.set_domain_used_bytes(usage.domain_used.count());
  response.set_domain_peak_bytes(usage.domain_peak.count());
  response.set_job_waited_ms(usage.job_waited / std::chrono::milliseconds(1));
  response.set_job_bypass_bytes(usage.job_bypass.count());
  response.set_capacity_bytes(usage.capacity.count());
  response.set_available_bytes(usage.available.count());
  if (usage.size) response.set_size_bytes(usage.size->count());
  response.set_job_spills(usage.job_spills);
  response.set_job_spilled_ms(usage.job_spilled_for / std::chrono::milliseconds(1));
  return absl::OkStatus();
}

absl::Status BrokerService::GetCap(const Identity& identity, const v1::GetCapRequest& wire,
                                   v1::GetCapResponse& response) {
  MB_ASSIGN_OR_RETURN(const DeviceIndex device, broker_.FindDevice(wire.device()));
  MB_ASSIGN_OR_RETURN(const core::CapUsage usage,
                      broker_.GetCap(identity.peer, wire.domain(), device));
  if (usage.cap) response.set_cap_bytes(usage.cap->count());
  response.set_used_bytes(usage.used.count());
  return absl::OkStatus();
}

absl::Status BrokerService::DescribeWait(const Identity& identity,
                                         const v1::DescribeWaitRequest& wire,
                                         v1::DescribeWaitResponse& response) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  MB_ASSIGN_OR_RETURN(const std::string line, broker_.DescribeWait(caller));
  response.set_line(Printable(line));
  response.set_paused(broker_.IsPaused(caller));
  response.set_waited_for(Printable(broker_.DescribeWaitForJob(caller)));
  return absl::OkStatus();
}

absl::Status BrokerService::BeginHold(const Identity& identity, const v1::BeginHoldRequest& wire,
                                      v1::BeginHoldResponse& response) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  MB_ASSIGN_OR_RETURN(const DeviceIndex device, broker_.FindDevice(wire.device()));
  MB_ASSIGN_OR_RETURN(const ReuseHoldId hold,
                      broker_.BeginHold(caller, RequestId{wire.request_id()}, device));
  response.set_hold_id(Raw(hold));
  return absl::OkStatus();
}

absl::Status BrokerService::EndHold(const Identity& identity, const v1::EndHoldRequest& wire,
                                    v1::EndHoldResponse& /*response*/) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  return broker_.EndHold(caller, RequestId{wire.request_id()}, ReuseHoldId{wire.hold_id()});
}

absl::Status BrokerService::TrimPool(const CallPtr& call, const v1::TrimPoolRequest& wire) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(call->identity(), wire.client_id()));
  MB_ASSIGN_OR_RETURN(const DeviceIndex device, broker_.FindDevice(wire.device()));
  broker_.TrimPool(AddPending(call, RequestKind::kTrim), caller, device);
  return absl::OkStatus();
}

absl::Status BrokerService::Listen(const CallPtr& call, const v1::ListenRequest& wire) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, KnownCaller(call->identity(), wire.client_id()));
  streams_.Listen(caller, call);
  return absl::OkStatus();
}

absl::Status BrokerService::Offer(const Identity& identity, const v1::OfferRequest& wire,
                                  v1::OfferResponse& /*response*/) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, KnownCaller(identity, wire.client_id()));
  streams_.SetOffer(caller,
                    {.idle = wire.idle(), .callback = wire.callback(), .spill = wire.spill()});
  return absl::OkStatus();
}

absl::Status BrokerService::AnswerPressure(const Identity& identity,
                                           const v1::AnswerPressureRequest& wire,
                                           v1::AnswerPressureResponse& /*response*/) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  return broker_.AnswerPressure(caller, AskId{wire.ask_id()});
}

absl::Status BrokerService::UpdateSpill(const Identity& identity,
                                        const v1::UpdateSpillRequest& wire,
                                        v1::UpdateSpillResponse& /*response*/) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, wire.client_id()));
  MB_ASSIGN_OR_RETURN(const core::SpillUpdate update, FromWire(wire, broker_));
  return broker_.UpdateSpill(caller, update);
}

absl::Status BrokerService::Report(const Identity& identity, const v1::ReportRequest& wire,
                                   v1::ReportResponse& /*response*/) {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, KnownCaller(identity, wire.client_id()));
  if (const size_t size = wire.report().ByteSizeLong(); size > kMaxReportBytes) {
    return absl::OutOfRangeError(
        absl::StrFormat("the report takes %d bytes, and the limit is %d; list fewer members", size,
                        kMaxReportBytes));
  }
  for (DeviceIndex device = 0; device < devices_.size(); ++device) {
    MB_RETURN_IF_ERROR(broker_.SetUnused(caller, device, UnusedIn(wire.report(), device)));
  }
  return streams_.SetReport(caller, wire.report(), *identity.quota);
}

absl::StatusOr<core::Caller> BrokerService::KnownCaller(const Identity& identity,
                                                        uint64_t client) const {
  MB_ASSIGN_OR_RETURN(const core::Caller caller, CallerOf(identity, client));
  MB_RETURN_IF_ERROR(broker_.CheckCaller(caller));
  return caller;
}

core::CallId BrokerService::AddPending(const CallPtr& call, RequestKind request_kind) {
  const core::CallId id = NewCallId();
  pending_.emplace(id, Pending{call, request_kind});
  return id;
}

v1::AllocateResponse BrokerService::SegmentsResponse(const core::Answer& answer) const {
  v1::AllocateResponse response;
  if (const auto* refusal = std::get_if<core::Refusal>(&answer)) {
    *response.mutable_refusal() = ToWire(*refusal);
    return response;
  }
  const auto& grant = std::get<core::Grant>(answer);
  if (grant.charges.empty()) return response;  // It was only wanted if there was room.
  response.mutable_grant()->set_device(grant.device);
  response.mutable_grant()->set_run_id(broker_.run_id());
  for (const core::GrantedCharge& charge : grant.charges) {
    *response.mutable_grant()->add_segments() = ToWire(charge, devices_.Find(charge.memory));
  }
  return response;
}

}  // namespace mb::server
