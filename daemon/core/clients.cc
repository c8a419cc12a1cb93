#include "daemon/core/clients.h"

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "daemon/core/access.h"
#include "daemon/core/domain_rules.h"

namespace mb::core {
namespace {

Attachment AttachmentOf(const Client& client) {
  const Domain& domain = *client.domain;
  return {client.id, domain.name, domain.id, domain.generation, domain.settings.kind};
}

bool IsMember(const Process& process, const Domain& domain) {
  return std::any_of(process.clients.begin(), process.clients.end(), [&](const auto& client) {
    return IsInDomain(client.second->domain->name, domain.name);
  });
}

// Each client keeps the rights that it attached with, and the quota that it counts against.
void SetPeer(World& world, Process& process, const Peer& peer) {
  const Peer& before = process.peer;
  if (before.uid != peer.uid || before.bound != peer.bound) {
    const auto earlier = std::make_shared<const Peer>(before);
    for (const auto& [id, client] : process.clients) {
      if (client->earlier_peer) continue;
      client->earlier_peer = earlier;
      world.changes.clients.push_back(id);
    }
  }
  process.peer = peer;
}

}  // namespace

Clients::Clients(World& world, Recorder& recorder, Stock& stock, Reclaimer& reclaimer,
                 Unmanaged& unmanaged, Domains& domains, Charges& charges, Grants& grants,
                 Sharing& sharing)
    : world_(world),
      recorder_(recorder),
      stock_(stock),
      reclaimer_(reclaimer),
      unmanaged_(unmanaged),
      domains_(domains),
      charges_(charges),
      grants_(grants),
      sharing_(sharing) {}

absl::StatusOr<Attachment> Clients::Attach(const Peer& peer, const AttachRequest& request) {
  const Process* known = Find(peer.process);
  const bool replaced =
      known != nullptr && known->image != 0 && request.image != 0 && known->image != request.image;
  if (known != nullptr && !replaced) {
    if (const auto earlier = known->attaches.find(request.id); earlier != known->attaches.end()) {
      return AttachmentOf(*clients_.at(earlier->second));
    }
  }
  for (const DeviceIndex device : request.devices) MB_RETURN_IF_ERROR(CheckDevice(world_, device));
  MB_ASSIGN_OR_RETURN(Domain * domain, domains_.FindFor(peer, request.domain));
  MB_RETURN_IF_ERROR(CheckMayJoin(world_, *domain, peer));
  if (domain->retired && !(known != nullptr && IsMember(*known, *domain))) {
    return RetiredError(*domain);
  }

  // The domain may be a job whose only client is the program that exec replaced.
  ++domain->clients;
  if (replaced) EndProcess(peer.process, Charges::Fate::kToDriver);
  const absl::StatusOr<Client*> client = Create(peer, request, *domain);
  --domain->clients;
  domains_.Prune(*domain);
  if (!client.ok()) return client.status();
  return AttachmentOf(**client);
}

absl::StatusOr<Client*> Clients::Create(const Peer& peer, const AttachRequest& request,
                                        Domain& parent) {
  if (clients_.size() >= kMaxClients) {
    return absl::OutOfRangeError(
        absl::StrFormat("the daemon has its limit of %d clients; end some first", kMaxClients));
  }
  MB_RETURN_IF_ERROR(world_.journal_problem);
  Domain* domain = &parent;
  if (request.job) {
    MB_ASSIGN_OR_RETURN(domain, domains_.MakeJob(parent, *request.job, request.devices, peer));
  }
  std::unique_ptr<Client> owned = Make(*domain);
  Client& client = *owned;
  if (request.peak) {
    const absl::Status status = domains_.Declare(
        client.burster, *domain, *request.peak, request.devices,
        [&](DeviceIndex device) -> Account& { return client.stakes[device].account; });
    if (!status.ok()) {
      domains_.Prune(*domain);
      return status;
    }
  }

  Process& process = processes_[peer.process];
  SetPeer(world_, process, peer);
  process.connected = true;
  if (request.image != 0) process.image = request.image;
  client.id = ClientId{world_.NextId()};
  client.attach_request = request.id;
  Enlist(std::move(owned), process);
  // Where the process has its context already, none is kept free for it.
  for (const DeviceIndex device : process.devices) {
    if (world_.devices[device].account.contexts > 0) Arrive(client.stakes[device]);
  }
  return &client;
}

std::unique_ptr<Client> Clients::Make(Domain& domain) const {
  auto owned = std::make_unique<Client>();
  Client& client = *owned;
  client.domain = &domain;
  client.stakes = std::vector<Stake>(world_.devices.size());
  for (DeviceIndex device = 0; device < client.stakes.size(); ++device) {
    Stake& stake = client.stakes[device];
    stake.client = &client;
    stake.device = device;
    stake.last_active = world_.now;
    stake.account.stake = &stake;
    stake.account.parent = &domain.shares[device].account;
  }
  return owned;
}

void Clients::Enlist(std::unique_ptr<Client> owned, Process& process) {
  Client& client = *owned;
  client.process = &process;
  process.clients.emplace(client.id, &client);
  if (Raw(client.attach_request) != 0) process.attaches.emplace(client.attach_request, client.id);
  ++client.domain->clients;
  clients_.emplace(client.id, std::move(owned));
  world_.changes.processes.push_back(process.peer.process);
  world_.changes.clients.push_back(client.id);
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
  if (record.earlier_peer) {
    Peer earlier = *record.earlier_peer;
    earlier.process = owner.peer.process;
    client.earlier_peer = std::make_shared<const Peer>(std::move(earlier));
  }
  Enlist(std::move(owned), process);
  return client;
}

void Clients::SetOperators(absl::FunctionRef<bool(const Peer&)> is_operator) {
  for (auto& [process_id, process] : processes_) {
    if (process.peer.admin != is_operator(process.peer)) {
      process.peer.admin = !process.peer.admin;
      world_.changes.processes.push_back(process_id);
    }
    for (const auto& [id, client] : process.clients) {
      const Peer* earlier = client->earlier_peer.get();
      if (earlier == nullptr || earlier->admin == is_operator(*earlier)) continue;
      Peer changed = *earlier;
      changed.admin = !changed.admin;
      client->earlier_peer = std::make_shared<const Peer>(std::move(changed));
      world_.changes.clients.push_back(id);
    }
  }
}

void Clients::Detach(Client& client) {
  Silence(client);
  std::vector<ChargeId> lazy;
  for (const auto& [id, charge] : client.charges) {
    if (charge.kind == ChargeKind::kLazySegment || charge.size.zero()) lazy.push_back(id);
  }
  for (const ChargeId id : lazy) charges_.End(client, id, Charges::Fate::kToDriver);
  sharing_.EndClaims(client);
  if (client.charges.empty() && client.stranded.empty() && client.uses.empty()) Destroy(client);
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

void Clients::Arrive(Stake& stake) {
  if (stake.present) return;
  Device& device = world_.devices[stake.device];
  stake.present = true;
  stake.place = device.stakes.size();
  device.stakes.push_back(&stake);
  world_.ledger.AddUser(stake.account);
  Process& process = *stake.client->process;
  world_.changes.clients.push_back(stake.client->id);
  if (process.devices.insert(stake.device).second) {
    world_.changes.processes.push_back(process.peer.process);
    unmanaged_.OnNewProcess(stake.device, process.peer.pid);
    stock_.MakeRoom(stake.device, device.account);
  }
}

void Clients::EndProcess(ProcessId id, Charges::Fate fate) {
  const Process* process = Find(id);
  if (process == nullptr) return;
  // All of its holds end before any of its segments go to a pool.
  const std::map<ClientId, Client*> clients = process->clients;
  for (const auto& [client_id, client] : clients) Silence(*client);
  for (const auto& [client_id, client] : clients) {
    std::vector<Bytes> held;
    for (const Stake& stake : client->stakes) held.push_back(stake.account.held);
    charges_.EndAll(*client, fate);
    sharing_.EndUses(*client);
    for (const Stake& stake : client->stakes) {
      if (!stake.present) continue;
      recorder_.Activity(EventKind::kDeath, stake, held[stake.device]);
      ++world_.devices[stake.device].returns;
      unmanaged_.Refresh(stake.device);
    }
    Destroy(*client);
  }
}

void Clients::Silence(Client& client) {
  client.ended = true;
  world_.changes.clients.push_back(client.id);
  client.process->attaches.erase(client.attach_request);
  client.attach_request = {};
  const absl::Status ended = absl::CancelledError("the client has ended");
  while (!client.waiters.empty()) grants_.Abandon(*client.waiters.back(), ended);
  sharing_.AbandonWaits(client, ended);
  reclaimer_.SetOffer(client, {});
  charges_.EndHolds(client);
  recorder_.Flush(client);
}

void Clients::Destroy(Client& client) {
  for (Stake& stake : client.stakes) {
    if (!stake.present) continue;
    reclaimer_.Forget(stake);
    std::vector<Stake*>& stakes = world_.devices[stake.device].stakes;
    stakes[stake.place] = stakes.back();
    stakes[stake.place]->place = stake.place;
    stakes.pop_back();
    world_.ledger.RemoveUser(stake.account);
  }
  Process& process = *client.process;
  Domain& domain = *client.domain;
  process.clients.erase(client.id);
  world_.changes.processes.push_back(process.peer.process);
  world_.changes.clients.push_back(client.id);
  if (process.clients.empty()) processes_.erase(ProcessId{process.peer.process});
  clients_.erase(ClientId{client.id});
  --domain.clients;
  domains_.Prune(domain);
}

}  // namespace mb::core
