#include "daemon/core/broker.h"

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/domain_rules.h"
#include "daemon/core/invariants.h"
#include "daemon/core/no_effects.h"
#include "daemon/core/once.h"
#include "daemon/core/parts.h"
#include "daemon/core/restore.h"
#include "daemon/core/shared_reports.h"

namespace mb::core {
namespace {

absl::Status ShuttingDown() { return absl::UnavailableError("the daemon is shutting down"); }

}  // namespace

Broker::Broker(Settings settings, const Clock& clock, Effects& effects)
    : parts_(std::make_unique<Parts>(std::move(settings), clock, effects)) {}

Broker::~Broker() = default;

absl::Status Broker::Restore(Saved saved, const std::set<ChargeId>& at_hand) {
  MB_RETURN_IF_ERROR(saved.Check());
  const Parts::Step step(*parts_);
  core::Restore(*parts_, std::move(saved), at_hand);
  parts_->run_id = parts_->world.NextId();
  parts_->scribe.Begin();
  return absl::OkStatus();
}

uint64_t Broker::run_id() const { return parts_->run_id; }

const Timing& Broker::timing() const { return parts_->world.settings.timing; }

absl::StatusOr<DeviceIndex> Broker::FindDevice(const std::string& name) const {
  const std::vector<Device>& devices = parts_->world.devices;
  DeviceIndex index = 0;
  if (name.empty() || absl::SimpleAtoi(name, &index)) {
    MB_RETURN_IF_ERROR(CheckDevice(parts_->world, index));
    return index;
  }
  for (index = 0; index < devices.size(); ++index) {
    if (absl::EqualsIgnoreCase(devices[index].spec.uuid, name)) return index;
  }
  return absl::NotFoundError(absl::StrFormat(
      "the daemon has no device %s; `membroker status` lists the indexes and UUIDs", Quote(name)));
}

absl::StatusOr<Attachment> Broker::Attach(const Peer& peer, const AttachRequest& request) {
  const Parts::Step step(*parts_);
  MB_RETURN_IF_ERROR(parts_->quotas.Admit(peer, request));
  return parts_->clients.Attach(peer, request);
}

absl::Status Broker::Detach(Caller caller) {
  const Parts::Step step(*parts_);
  MB_ASSIGN_OR_RETURN(Client * client, parts_->clients.Find(caller));
  parts_->clients.Detach(*client);
  return absl::OkStatus();
}

absl::Status Broker::CheckCaller(Caller caller) const {
  return parts_->clients.Find(caller).status();
}

void Broker::Charge(CallId call, Caller caller, const ChargeRequest& request) {
  const Parts::Step step(*parts_);
  const absl::StatusOr<Client*> client = parts_->clients.Find(caller);
  absl::Status status = parts_->stopped ? ShuttingDown() : client.status();
  if (status.ok()) status = parts_->quotas.Admit(**client, request);
  if (status.ok()) {
    status = parts_->requests.Charge(call, **client, parts_->quotas.LimitWait(**client, request));
  }
  if (!status.ok()) parts_->world.Reply(call, status);
}

void Broker::Reissue(CallId call, Caller caller, const std::vector<ChargeId>& segments) {
  const Parts::Step step(*parts_);
  const absl::StatusOr<Client*> client = parts_->clients.Find(caller);
  absl::Status status = parts_->stopped ? ShuttingDown() : client.status();
  if (status.ok()) status = parts_->reissues.Reissue(call, **client, segments);
  if (!status.ok()) parts_->world.Reply(call, status);
}

void Broker::Cancel(CallId call) {
  const Parts::Step step(*parts_);
  const absl::Status cancelled = absl::CancelledError("the call was cancelled");
  if (Waiter* waiter = parts_->grants.Find(call)) parts_->grants.Abandon(*waiter, cancelled);
  parts_->sharing.Abandon(call, cancelled);
}

void Broker::Free(CallId call, Caller caller, const FreeRequest& request) {
  const Parts::Step step(*parts_);
  const absl::StatusOr<Client*> client = parts_->clients.Find(caller);
  parts_->stock.BeginReply(call);
  parts_->stock.EndReply(client.ok() ? parts_->requests.Free(**client, request) : client.status());
}

void Broker::TrimPool(CallId call, Caller caller, DeviceIndex device) {
  const Parts::Step step(*parts_);
  const absl::StatusOr<Client*> client = parts_->clients.Find(caller);
  const absl::Status status = client.ok() ? CheckDevice(parts_->world, device) : client.status();
  parts_->stock.BeginReply(call);
  if (status.ok()) parts_->stock.Empty(*(*client)->domain, device);
  parts_->stock.EndReply(status);
}

absl::Status Broker::Shrink(Caller caller, RequestId id, ChargeId reservation, Bytes by,
                            std::optional<Bytes> slack) {
  const Parts::Step step(*parts_);
  MB_ASSIGN_OR_RETURN(Client * client, parts_->clients.Find(caller));
  return parts_->requests.Shrink(*client, id, reservation, by, slack);
}

absl::StatusOr<HoldId> Broker::BeginHold(Caller caller, RequestId id, DeviceIndex device) {
  const Parts::Step step(*parts_);
  MB_ASSIGN_OR_RETURN(Client * client, parts_->clients.Find(caller));
  MB_RETURN_IF_ERROR(parts_->quotas.AdmitHold(*client, id));
  return parts_->requests.BeginHold(*client, id, device);
}

absl::Status Broker::EndHold(Caller caller, RequestId id, HoldId hold) {
  const Parts::Step step(*parts_);
  MB_ASSIGN_OR_RETURN(Client * client, parts_->clients.Find(caller));
  return parts_->requests.EndHold(*client, id, hold);
}

absl::Status Broker::ReportFailure(Caller caller, const FailureReport& report) {
  const Parts::Step step(*parts_);
  MB_ASSIGN_OR_RETURN(Client * client, parts_->clients.Find(caller));
  return parts_->requests.ReportFailure(*client, report);
}

absl::StatusOr<Usage> Broker::GetUsage(Caller caller, DeviceIndex device) const {
  MB_ASSIGN_OR_RETURN(const Client* client, parts_->clients.Find(caller));
  MB_RETURN_IF_ERROR(CheckDevice(parts_->world, device));
  Usage usage = UsageOf(client->stakes[device], parts_->world.clock.Now());
  if (!parts_->world.devices[device].unhealthy.empty()) usage.free = Bytes();
  return usage;
}

absl::StatusOr<std::string> Broker::DescribeWait(Caller caller) const {
  MB_ASSIGN_OR_RETURN(const Client* client, parts_->clients.Find(caller));
  if (client->waiters.empty() && !client->name_waits.empty()) {
    return WaitLine(parts_->shelf, *client->name_waits.front());
  }
  return parts_->inspector.DescribeWait(*client);
}

absl::Status Broker::SetOffer(Caller caller, Offer offer) {
  const Parts::Step step(*parts_);
  MB_ASSIGN_OR_RETURN(Client * client, parts_->clients.Find(caller));
  parts_->reclaimer.SetOffer(*client, offer);
  return absl::OkStatus();
}

absl::Status Broker::AnswerPressure(Caller caller, AskId ask) {
  const Parts::Step step(*parts_);
  MB_ASSIGN_OR_RETURN(Client * client, parts_->clients.Find(caller));
  parts_->reclaimer.OnAnswer(*client, ask);
  return absl::OkStatus();
}

std::optional<ChargeId> Broker::MemoryOf(ProcessId process, ChargeId segment) const {
  const Process* owner = parts_->clients.Find(process);
  if (owner == nullptr) return std::nullopt;
  for (const auto& [id, client] : owner->clients) {
    const auto found = client->charges.find(segment);
    if (found != client->charges.end() && found->second.kind == ChargeKind::kSegment) {
      return HasMemoryHere(found->second) ? std::optional(found->second.memory) : std::nullopt;
    }
  }
  for (const Device& device : parts_->world.devices) {
    const auto found = device.buffers.find(segment);
    if (found == device.buffers.end()) continue;
    // The asker has just opened it, so its use is among the latest.
    const auto& uses = found->second->uses;
    const auto is_own = [owner](const auto& use) { return use.second->process == owner; };
    if (std::any_of(uses.rbegin(), uses.rend(), is_own)) return segment;
  }
  return std::nullopt;
}

void Broker::OpenShared(CallId call, Caller caller, const OpenRequest& request) {
  const Parts::Step step(*parts_);
  const absl::StatusOr<Client*> client = parts_->clients.Find(caller);
  absl::Status status = parts_->stopped ? ShuttingDown() : client.status();
  if (status.ok()) status = parts_->quotas.Admit(**client, request);
  if (status.ok()) status = parts_->sharing.Open(call, **client, request);
  if (!status.ok()) parts_->world.Reply(call, status);
}

absl::StatusOr<ChargeId> Broker::SealShared(Caller caller, SealRequest request) {
  const auto seal = [&]() -> absl::StatusOr<ChargeId> {
    const Parts::Step step(*parts_);
    MB_ASSIGN_OR_RETURN(Client * client, parts_->clients.Find(caller));
    MB_RETURN_IF_ERROR(parts_->quotas.Admit(*client, request));
    return parts_->sharing.Seal(*client, std::move(request));
  };
  MB_ASSIGN_OR_RETURN(const ChargeId id, seal());
  if (parts_->scribe.behind()) return parts_->world.journal_problem;
  return id;
}

absl::Status Broker::CloseShared(Caller caller, const CloseRequest& request) {
  const Parts::Step step(*parts_);
  MB_ASSIGN_OR_RETURN(Client * client, parts_->clients.Find(caller));
  return parts_->sharing.Close(*client, request);
}

absl::Status Broker::RemoveShared(const Peer& actor, const RemoveRequest& request) {
  const Parts::Step step(*parts_);
  const auto remove = [&] { return NoSubject(parts_->sharing.Remove(actor, request)); };
  if (Raw(request.client) == 0) return remove().status();
  MB_ASSIGN_OR_RETURN(Client * known, parts_->clients.Find({actor.process, request.client}));
  return Once(parts_->world, *known, request.id, remove).status();
}

std::vector<SharedStatus> Broker::ListShared(const Peer& reader) const {
  return ListBuffers(parts_->world, parts_->shelf, parts_->sharing.waits(), reader);
}

bool Broker::NeedsSharedBuffers() const {
  const auto& buffers = parts_->shelf.all();
  return std::any_of(buffers.begin(), buffers.end(), [](const auto& entry) {
    return !entry.second.uses.empty() || !entry.second.sealed->evictable;
  });
}

std::vector<ChargeId> Broker::WantedFrom(Caller caller) const {
  const absl::StatusOr<Client*> client = parts_->clients.Find(caller);
  return client.ok() ? Sharing::WantedFrom(**client) : std::vector<ChargeId>();
}

absl::Status Broker::HandBack(ProcessId process, ChargeId buffer,
                              absl::FunctionRef<absl::Status(const Sealed&)> take) {
  const Parts::Step step(*parts_);
  return parts_->sharing.HandBack(parts_->clients.Find(process), buffer, take);
}

void Broker::OnConnection(ProcessId process, bool connected) {
  if (Process* known = parts_->clients.Find(process)) known->connected = connected;
}

void Broker::OnDeath(ProcessId process) {
  const Parts::Step step(*parts_);
  parts_->clients.OnDeath(process);
}

bool Broker::HasClients() const { return !parts_->clients.processes().empty(); }

void Broker::OnCreated(OrderId order, const absl::Status& result) {
  const Parts::Step step(*parts_);
  if (!parts_->reissues.OnCreated(order, result)) parts_->grants.OnCreated(order, result);
}

void Broker::OnReleased(ChargeId key, const absl::Status& result) {
  const Parts::Step step(*parts_);
  parts_->stock.OnReleased(key, result);
}

void Broker::OnStranded(DeviceIndex device, const NewSegment& segment) {
  const Parts::Step step(*parts_);
  parts_->stock.Quarantine(device, segment.key, segment.size);
}

void Broker::OnTrouble(DeviceIndex device, const std::string& trouble, bool hangs) {
  const Parts::Step step(*parts_);
  parts_->world.devices[device].hangs = hangs;
  parts_->stock.SetTrouble(device, trouble);
  if (trouble.empty()) return;
  parts_->grants.RecallOrders(device);
  parts_->reissues.AbandonOn(device);
}

void Broker::OnSample(DeviceIndex device, const std::optional<DeviceSample>& sample, bool asked) {
  const Parts::Step step(*parts_);
  parts_->unmanaged.OnSample(device, sample, asked);
  parts_->stock.MakeRoom(device, parts_->world.devices[device].account);
}

Instant Broker::NextTick() const {
  return std::min({parts_->queue.NextTick(), parts_->reclaimer.NextTick(),
                   parts_->recorder.NextTick(), parts_->sharing.NextTick(),
                   parts_->scribe.NextTick()});
}

void Broker::OnTick() {
  const Parts::Step step(*parts_);
  parts_->reclaimer.OnTick();
  parts_->sharing.OnTick();
  parts_->recorder.FlushUntil(parts_->world.now);
}

absl::StatusOr<DomainInfo> Broker::SetDomain(const std::string& name, const DomainChange& change) {
  const Parts::Step step(*parts_);
  MB_ASSIGN_OR_RETURN(const Domain* domain, parts_->domains.Set(name, change));
  parts_->OnLimitsChanged();
  return InfoOf(parts_->world, *domain);
}

absl::Status Broker::RemoveDomain(const std::string& name) {
  const Parts::Step step(*parts_);
  return parts_->domains.Remove(name);
}

absl::Status Broker::FreezeDomain(const std::string& name, bool frozen) {
  const Parts::Step step(*parts_);
  return parts_->domains.Freeze(name, frozen);
}

absl::Status Broker::Reconfigure(const Plan& plan) {
  const Parts::Step step(*parts_);
  MB_RETURN_IF_ERROR(parts_->domains.Reconfigure(plan));
  for (DeviceIndex device = 0; device < parts_->world.devices.size(); ++device) {
    parts_->stock.MakeRoom(device, parts_->world.devices[device].account);
  }
  parts_->OnLimitsChanged();
  return absl::OkStatus();
}

absl::Status Broker::CheckPlan(const Plan& plan) const {
  NoEffects effects;
  return Broker(parts_->world.settings, parts_->world.clock, effects).Reconfigure(plan);
}

std::vector<std::string> Broker::TakeOutrankedJobs() { return parts_->domains.TakeOutrankedJobs(); }

void Broker::SetOperators(absl::FunctionRef<bool(const Peer&)> is_operator) {
  const Parts::Step step(*parts_);
  parts_->clients.SetOperators(is_operator);
  parts_->quotas.Recount();
}

absl::StatusOr<DomainInfo> Broker::FindDomain(const std::string& name) const {
  MB_ASSIGN_OR_RETURN(const Domain* domain, parts_->domains.Find(name));
  return InfoOf(parts_->world, *domain);
}

std::vector<DomainInfo> Broker::ListDomains() const {
  std::vector<DomainInfo> domains;
  for (const auto& [name, domain] : parts_->domains.all())
    domains.push_back(InfoOf(parts_->world, *domain));
  return domains;
}

std::vector<DeviceStatus> Broker::Status() const {
  parts_->world.now = parts_->world.clock.Now();
  std::vector<DeviceStatus> devices;
  for (DeviceIndex device = 0; device < parts_->world.devices.size(); ++device) {
    devices.push_back(parts_->inspector.Status(device));
  }
  return devices;
}

absl::StatusOr<Explanation> Broker::Explain(const Subject& subject,
                                            std::optional<uint32_t> uid) const {
  parts_->world.now = parts_->world.clock.Now();
  absl::StatusOr<Explanation> memory = parts_->inspector.Explain(subject, uid);
  if (memory.ok() && memory->waiting) return memory;
  std::optional<Explanation> name =
      ExplainNameWait(parts_->shelf, parts_->sharing.waits(), subject, uid, parts_->world.now);
  if (name) return *std::move(name);
  return memory;
}

absl::StatusOr<std::vector<ProcessId>> Broker::Evict(const Subject& subject, const Peer& actor) {
  const Parts::Step step(*parts_);
  if (std::holds_alternative<std::monostate>(subject)) {
    return absl::InvalidArgumentError("name the pid or the domain to evict");
  }
  if (const auto* name = std::get_if<std::string>(&subject)) {
    MB_RETURN_IF_ERROR(parts_->domains.Find(*name).status());
  }
  std::vector<ProcessId> processes;
  for (const auto& [process_id, process] : parts_->clients.processes()) {
    for (const auto& [id, client] : process.clients) {
      if (!Covers(subject, process.peer.pid, client->domain->name)) continue;
      parts_->recorder.Eviction(*client, actor);
      if (processes.empty() || processes.back() != process_id) processes.push_back(process_id);
    }
  }
  if (processes.empty()) {
    return absl::NotFoundError(absl::StrFormat(
        "the daemon has no client for %s; `membroker status` lists them", Describe(subject)));
  }
  return processes;
}

void Broker::Shutdown() {
  const Parts::Step step(*parts_);
  parts_->stopped = true;
  parts_->grants.AbandonAll(ShuttingDown());
  parts_->reissues.AbandonAll(ShuttingDown());
  parts_->sharing.AbandonAll(ShuttingDown());
  parts_->stock.AbortReplies(ShuttingDown());
  parts_->recorder.FlushUntil(kNever);
}

absl::Status Broker::CheckInvariants() const {
  MB_RETURN_IF_ERROR(CheckSharing(parts_->world, parts_->clients, parts_->shelf, parts_->sharing));
  return core::CheckInvariants(parts_->world, parts_->domains, parts_->clients);
}

}  // namespace mb::core
