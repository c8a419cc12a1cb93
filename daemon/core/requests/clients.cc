#include "daemon/core/requests/clients.h"

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "daemon/core/model/access.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::core {
namespace {

constexpr size_t kRememberedDead = 64;

Attachment AttachmentOf(const CoreState& state, const Client& client) {
  const Domain& domain = *client.domain;
  return {client.id,         domain.name,          domain.id,
          domain.generation, domain.settings.kind, WhyNoSpill(state, client)};
}

bool IsMembrokerProgram(const std::string& command) {
  const std::string program = command.substr(0, command.find(' '));
  return program == "membroker" || program.ends_with("/membroker");
}

bool IsMember(const Process& process, const Domain& domain) {
  return std::any_of(process.clients.begin(), process.clients.end(), [&](const auto& client) {
    return IsInDomain(client.second->domain->name, domain.name);
  });
}

// Each client keeps the rights that it attached with, and the quota that it counts against.
void SetPeer(CoreState& state, Process& process, const Peer& peer) {
  const Peer& before = process.peer;
  if (before.uid != peer.uid || before.listener_domain != peer.listener_domain) {
    const auto earlier = std::make_shared<const Peer>(before);
    for (const auto& [id, client] : process.clients) {
      if (client->earlier_peer) continue;
      client->earlier_peer = earlier;
      state.changes.clients.push_back(id);
    }
  }
  process.peer = peer;
}

}  // namespace

Clients::Clients(CoreState& state, EventRecorder& recorder, Reclaimer& reclaimer,
                 UnmanagedMemory& unmanaged, Domains& domains, Charges& charges, Grants& grants,
                 SharedBufferRequests& buffer_requests)
    : state_(state),
      recorder_(recorder),
      reclaimer_(reclaimer),
      unmanaged_(unmanaged),
      domains_(domains),
      charges_(charges),
      grants_(grants),
      buffer_requests_(buffer_requests) {}

absl::StatusOr<Attachment> Clients::Attach(const Peer& peer, const AttachRequest& request) {
  const Process* known = Find(peer.process);
  const bool replaced =
      known != nullptr && known->image != 0 && request.image != 0 && known->image != request.image;
  if (known != nullptr && !replaced) {
    if (const auto earlier = known->attaches.find(request.id); earlier != known->attaches.end()) {
      return AttachmentOf(state_, *clients_.at(earlier->second));
    }
  }
  for (const DeviceIndex device : request.devices) MB_RETURN_IF_ERROR(CheckDevice(state_, device));
  MB_ASSIGN_OR_RETURN(Domain * domain, domains_.FindFor(peer, request.domain));
  MB_RETURN_IF_ERROR(CheckMayJoin(state_, *domain, peer));
  if (domain->retired && !(known != nullptr && IsMember(*known, *domain))) {
    return RetiredError(*domain);
  }

  // The domain may be a job whose only client is the program that exec replaced.
  ++domain->clients;
  if (replaced) EndProcess(peer.process, Charges::Disposal::kToDriver);
  const absl::StatusOr<Client*> client = Create(peer, request, *domain);
  --domain->clients;
  domains_.Prune(*domain);
  if (!client.ok()) return client.status();
  return AttachmentOf(state_, **client);
}

absl::StatusOr<Client*> Clients::Create(const Peer& peer, const AttachRequest& request,
                                        Domain& parent) {
  if (clients_.size() >= kMaxClients) {
    return absl::OutOfRangeError(
        absl::StrFormat("the daemon has its limit of %d clients; end some first", kMaxClients));
  }
  MB_RETURN_IF_ERROR(state_.journal_problem);
  Domain* domain = &parent;
  if (request.job) {
    MB_ASSIGN_OR_RETURN(domain, domains_.MakeJob(parent, *request.job, request.devices, peer));
  }
  std::unique_ptr<Client> owned = Make(*domain);
  Client& client = *owned;
  if (request.peak) {
    const absl::Status status = domains_.Declare(
        client.burster, *domain, *request.peak, request.devices,
        [&](DeviceIndex device) -> Account& { return client.per_device[device].account; });
    if (!status.ok()) {
      domains_.Prune(*domain);
      return status;
    }
  }

  Process& process = processes_[peer.process];
  SetPeer(state_, process, peer);
  process.connected = true;
  if (request.image != 0) process.image = request.image;
  client.id = ClientId{state_.NextId()};
  client.attach_request = request.id;
  client.made_job = request.job.has_value();
  Register(std::move(owned), process);
  // Where the process has its context already, none is kept free for it.
  for (const DeviceIndex device : process.devices) {
    if (state_.devices[device].account.reserved_contexts() > 0)
      charges_.JoinDevice(client.per_device[device]);
  }
  return &client;
}

std::unique_ptr<Client> Clients::Make(Domain& domain) const {
  auto owned = std::make_unique<Client>();
  Client& client = *owned;
  client.domain = &domain;
  client.per_device = std::vector<ClientDeviceState>(state_.devices.size());
  for (DeviceIndex device = 0; device < client.per_device.size(); ++device) {
    ClientDeviceState& client_device = client.per_device[device];
    client_device.client = &client;
    client_device.device = device;
    client_device.last_active = state_.now;
    state_.ledger.OpenClient(client_device.account, domain.per_device[device].account,
                             client_device);
  }
  return owned;
}

void Clients::Register(std::unique_ptr<Client> owned, Process& process) {
  Client& client = *owned;
  client.process = &process;
  process.clients.emplace(client.id, &client);
  if (Raw(client.attach_request) != 0) process.attaches.emplace(client.attach_request, client.id);
  ++client.domain->clients;
  if (client.made_job) {
    client.domain->maker = PeerOf(client).user;
    client.domain->made_by_run = IsMembrokerProgram(PeerOf(client).command);
  }
  clients_.emplace(client.id, std::move(owned));
  state_.changes.processes.push_back(process.peer.process);
  state_.changes.clients.push_back(client.id);
}

Client& Clients::Restore(const ClientRecord& record, const ProcessRecord& owner, Domain& domain) {
  Process& process = processes_[owner.peer.process];
  process.peer = owner.peer;
  process.image = owner.image;
  process.connected = false;
  process.devices.insert(owner.devices.begin(), owner.devices.end());
  std::unique_ptr<Client> owned = Make(domain);
  Client& client = *owned;
  client.id = record.id;
  client.attach_request = record.attach_request;
  client.ended = record.ended;
  client.made_job = record.made_job;
  client.suspended = record.suspended;
  if (record.earlier_peer) {
    Peer earlier = *record.earlier_peer;
    earlier.process = owner.peer.process;
    client.earlier_peer = std::make_shared<const Peer>(std::move(earlier));
  }
  Register(std::move(owned), process);
  return client;
}

void Clients::SetOperators(absl::FunctionRef<bool(const Peer&)> is_operator) {
  for (auto& [process_id, process] : processes_) {
    if (process.peer.admin != is_operator(process.peer)) {
      process.peer.admin = !process.peer.admin;
      state_.changes.processes.push_back(process_id);
    }
    for (const auto& [id, client] : process.clients) {
      const Peer* earlier = client->earlier_peer.get();
      if (earlier == nullptr || earlier->admin == is_operator(*earlier)) continue;
      Peer changed = *earlier;
      changed.admin = !changed.admin;
      client->earlier_peer = std::make_shared<const Peer>(std::move(changed));
      state_.changes.clients.push_back(id);
    }
  }
}

void Clients::Detach(Client& client) {
  Deactivate(client);
  std::vector<ChargeId> lazy;
  for (const auto& [id, charge] : client.charges) {
    if (charge.kind == ChargeKind::kLazySegment || charge.size.zero()) lazy.push_back(id);
  }
  for (const ChargeId id : lazy) charges_.End(client, id, Charges::Disposal::kToDriver);
  buffer_requests_.EndClaims(client);
  if (client.charges.empty() && client.absent_charges.empty() && client.uses.empty())
    Destroy(client);
}

absl::StatusOr<Client*> Clients::Find(Caller caller) const {
  const auto found = clients_.find(caller.client);
  if (found != clients_.end() && !found->second->ended &&
      PeerOf(*found->second).process == caller.process) {
    return found->second.get();
  }
  return absl::NotFoundError(
      absl::StrFormat("this process has no client %d: it is another's, has ended, or was in a "
                      "journal that the daemon lost; attach again",
                      Raw(caller.client)));
}

Process* Clients::Find(ProcessId process) {
  const auto found = processes_.find(process);
  return found == processes_.end() ? nullptr : &found->second;
}

Client* Clients::WithId(ClientId id) const {
  const auto found = clients_.find(id);
  return found == clients_.end() ? nullptr : found->second.get();
}

void Clients::Attribute(DeviceIndex device, std::vector<ProcessUse>& uses) {
  if (uses.empty()) return;
  std::unordered_map<uint32_t, Domain*> domain_of;  // By pid, that of its latest client.
  for (const auto& [id, process] : processes_) {
    domain_of[process.peer.pid] = process.clients.rbegin()->second->domain;
  }
  const auto is_in_job = [&](uint32_t pid) {
    return domain_of.contains(pid) && domain_of[pid]->job;
  };
  std::unordered_map<const Domain*, Bytes> bypassed;
  for (ProcessUse& use : uses) {
    if (domain_of.contains(use.pid)) {
      use.domain = domain_of[use.pid]->name;
      continue;
    }
    const auto ancestor = std::find_if(use.ancestors.begin(), use.ancestors.end(), is_in_job);
    if (ancestor == use.ancestors.end()) continue;
    use.domain = domain_of[*ancestor]->name;
    use.bypasses = std::count(last_dead_.begin(), last_dead_.end(), use.pid) == 0;
    for (Domain* job = domain_of[*ancestor]; use.bypasses && job->job; job = job->parent) {
      Bytes& peak = job->per_device[device].peak_bypass;
      peak = std::max(peak, bypassed[job] += use.bytes);
    }
  }
}

void Clients::EndProcess(ProcessId id, Charges::Disposal disposal) {
  const Process* process = Find(id);
  if (process == nullptr) return;
  last_dead_.push_back(process->peer.pid);
  if (last_dead_.size() > kRememberedDead) last_dead_.pop_front();
  // All of its holds end before any of its segments go to a pool.
  const std::map<ClientId, Client*> clients = process->clients;
  for (const auto& [client_id, client] : clients) Deactivate(*client);
  for (const auto& [client_id, client] : clients) {
    std::vector<Bytes> held;
    for (const ClientDeviceState& client_device : client->per_device)
      held.push_back(client_device.account.held());
    charges_.EndAll(*client, disposal);
    buffer_requests_.EndUses(*client);
    for (const ClientDeviceState& client_device : client->per_device) {
      if (!client_device.present) continue;
      recorder_.Activity(EventKind::kDeath, client_device, held[client_device.device]);
      ++state_.devices[client_device.device].driver_frees;
      unmanaged_.Refresh(client_device.device);
    }
    Destroy(*client);
  }
}

void Clients::Deactivate(Client& client) {
  client.ended = true;
  state_.changes.clients.push_back(client.id);
  client.process->attaches.erase(client.attach_request);
  client.attach_request = {};
  const absl::Status ended = absl::CancelledError("the client has ended");
  while (!client.waiters.empty()) grants_.Abandon(*client.waiters.back(), ended);
  buffer_requests_.AbandonWaits(client, ended);
  reclaimer_.pressure().SetOffer(client, {});
  reclaimer_.spills().SetOffer(client, false);
  charges_.EndHolds(client);
  for (ClientDeviceState& client_device : client.per_device)
    charges_.SetLent(client_device, Bytes());
  recorder_.Flush(client);
}

void Clients::Destroy(Client& client) {
  for (ClientDeviceState& client_device : client.per_device) {
    reclaimer_.spills().Forget(client_device);
    if (!client_device.present) continue;
    reclaimer_.pressure().Forget(client_device);
    charges_.LeaveDevice(client_device);
  }
  Process& process = *client.process;
  Domain& domain = *client.domain;
  process.clients.erase(client.id);
  state_.changes.processes.push_back(process.peer.process);
  state_.changes.clients.push_back(client.id);
  if (process.clients.empty()) processes_.erase(ProcessId{process.peer.process});
  clients_.erase(ClientId{client.id});
  --domain.clients;
  domains_.Prune(domain);
}

}  // namespace mb::core
