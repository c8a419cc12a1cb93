#include "daemon/core/clients.h"

#include "absl/strings/str_format.h"
#include "common/status_macros.h"
#include "daemon/core/domain_rules.h"

namespace mb::core {
namespace {

Attachment AttachmentOf(const Client& client) {
  const Domain& domain = *client.domain;
  return {client.id, domain.name, domain.id, domain.generation, domain.settings.kind};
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
  MB_ASSIGN_OR_RETURN(Domain * domain, request.domain.empty() ? domains_.DefaultFor(peer)
                                                              : domains_.Find(request.domain));
  MB_RETURN_IF_ERROR(CheckAccess(*domain, peer));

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
  if (clients_.size() == kMaxClients) {
    return absl::OutOfRangeError(
        absl::StrFormat("the daemon has its limit of %d clients; end some first", kMaxClients));
  }
  Domain* domain = &parent;
  if (request.job) {
    MB_ASSIGN_OR_RETURN(domain, domains_.MakeJob(parent, *request.job, request.devices, peer));
  }
  auto owned = std::make_unique<Client>();
  Client& client = *owned;
  client.domain = domain;
  client.stakes = std::vector<Stake>(world_.devices.size());
  for (DeviceIndex device = 0; device < client.stakes.size(); ++device) {
    Stake& stake = client.stakes[device];
    stake.client = &client;
    stake.device = device;
    stake.last_active = world_.now;
    stake.account.stake = &stake;
    stake.account.parent = &domain->shares[device].account;
  }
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
  process.peer = peer;
  process.connected = true;
  if (request.image != 0) process.image = request.image;
  client.id = ClientId{world_.NextId()};
  client.process = &process;
  client.attach_request = request.id;
  process.clients.emplace(client.id, &client);
  if (Raw(request.id) != 0) process.attaches.emplace(request.id, client.id);
  ++domain->clients;
  clients_.emplace(client.id, std::move(owned));
  // Where the process has its context already, none is kept free for it.
  for (const DeviceIndex device : process.devices) {
    if (world_.devices[device].account.contexts > 0) Arrive(client.stakes[device]);
  }
  return &client;
}

void Clients::Detach(Client& client) {
  Silence(client);
  std::vector<ChargeId> lazy;
  for (const auto& [id, charge] : client.charges) {
    if (charge.kind == ChargeKind::kLazySegment || charge.size.zero()) lazy.push_back(id);
  }
  for (const ChargeId id : lazy) charges_.End(client, id, Charges::Fate::kToDriver);
  sharing_.EndClaims(client);
  if (client.charges.empty() && client.uses.empty()) Destroy(client);
}

absl::StatusOr<Client*> Clients::Find(Caller caller) const {
  const auto found = clients_.find(caller.client);
  if (found != clients_.end() && !found->second->ended &&
      PeerOf(*found->second).process == caller.process) {
    return found->second.get();
  }
  return absl::NotFoundError(
      absl::StrFormat("this process has no client %d: it is another's, has ended, or is from "
                      "before the daemon restarted; attach again",
                      Raw(caller.client)));
}

Process* Clients::Find(ProcessId process) {
  const auto found = processes_.find(process);
  return found == processes_.end() ? nullptr : &found->second;
}

void Clients::Arrive(Stake& stake) {
  if (stake.present) return;
  Device& device = world_.devices[stake.device];
  stake.present = true;
  stake.place = device.stakes.size();
  device.stakes.push_back(&stake);
  world_.ledger.AddUser(stake.account);
  Process& process = *stake.client->process;
  if (process.devices.insert(stake.device).second) {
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
  if (process.clients.empty()) processes_.erase(ProcessId{process.peer.process});
  clients_.erase(ClientId{client.id});
  --domain.clients;
  domains_.Prune(domain);
}

}  // namespace mb::core
