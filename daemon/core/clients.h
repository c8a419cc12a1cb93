#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "daemon/core/charges.h"
#include "daemon/core/domains.h"
#include "daemon/core/grants.h"
#include "daemon/core/sharing.h"

namespace mb::core {

// Processes and their clients, from Attach to death.
// Invariant: a client lives for as long as it has a charge or a use, unless its process has died.
class Clients {
 public:
  Clients(World& world, Recorder& recorder, Stock& stock, Reclaimer& reclaimer,
          Unmanaged& unmanaged, Domains& domains, Charges& charges, Grants& grants,
          Sharing& sharing);

  absl::StatusOr<Attachment> Attach(const Peer& peer, const AttachRequest& request);
  void Detach(Client& client);
  absl::StatusOr<Client*> Find(Caller caller) const;
  Process* Find(ProcessId process);
  // Also one that has ended. Null if there is none.
  Client* WithId(ClientId id) const;
  // Makes a client of an earlier daemon again, with nothing in it. Its process is not connected.
  Client& Restore(const ClientRecord& record, const ProcessRecord& owner, Domain& domain);

  void SetOperators(absl::FunctionRef<bool(const Peer&)> is_operator);

  // The client is about to ask for memory on the stake's device.
  void Arrive(Stake& stake);
  void OnDeath(ProcessId process) { EndProcess(process, Charges::Fate::kReusable); }

  const std::map<ProcessId, Process>& processes() const { return processes_; }

 private:
  absl::StatusOr<Client*> Create(const Peer& peer, const AttachRequest& request, Domain& parent);
  std::unique_ptr<Client> Make(Domain& domain) const;
  void Enlist(std::unique_ptr<Client> owned, Process& process);
  void EndProcess(ProcessId process, Charges::Fate fate);
  // Ends all that the client has but its charges and its uses.
  void Silence(Client& client);
  void Destroy(Client& client);

  World& world_;
  Recorder& recorder_;
  Stock& stock_;
  Reclaimer& reclaimer_;
  Unmanaged& unmanaged_;
  Domains& domains_;
  Charges& charges_;
  Grants& grants_;
  Sharing& sharing_;
  std::map<ProcessId, Process> processes_;  // Only those with a client.
  std::unordered_map<ClientId, std::unique_ptr<Client>> clients_;
};

}  // namespace mb::core
