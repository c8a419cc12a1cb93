#pragma once

#include <array>
#include <map>

#include "daemon/core/clients.h"
#include "daemon/core/tenant.h"

namespace mb::core {

// How much of the daemon's own memory and time a tenant who is no operator may take up. They are
// also refused short of each of the daemon's limits, which leaves the rest to operators.
//
// Nothing tells it when something ends. It keeps an upper bound of each count, which every request
// raises, and counts afresh only when that would pass the limit.
class Quotas {
 public:
  enum Item : size_t { kClients, kJobs, kWaiters, kEntries, kBuffers, kMetadata, kItems };
  struct Limit {
    uint64_t each;
    uint64_t in_all;
    const char* what;
    const char* remedy;
  };
  static constexpr std::array<Limit, kItems> kLimits = {{
      {4096, 49152, "clients", "end some first"},
      {4096, 49152, "jobs", "wait for some to end"},
      {2048, 8192, "waiting requests", "let some end"},
      {1 << 20, 1 << 22, "segments, reservations, holds and open buffers", "free some"},
      {4096, 12288, "shared buffers", "remove some with `membroker buffer rm`"},
      {64 << 20, 192 << 20, "bytes of shared buffers' metadata", "remove some buffers"},
  }};

  Quotas(const Domains& domains, const Clients& clients, const Shelf& shelf)
      : domains_(domains), clients_(clients), shelf_(shelf) {}

  // Each is OutOfRange if the request could pass a limit. A repeated one adds nothing, so passes.
  absl::Status Admit(const Peer& peer, const AttachRequest& request);
  absl::Status Admit(Client& client, const ChargeRequest& request);
  absl::Status Admit(Client& client, const OpenRequest& request);
  absl::Status Admit(Client& client, const SealRequest& request);
  absl::Status AdmitHold(Client& client, RequestId id);
  // Past the limit of waiters, a request loses its wait. It is still granted if it fits.
  ChargeRequest LimitWait(Client& client, ChargeRequest request);

  // For when an operator has become an ordinary tenant.
  void Recount() { tenants_.clear(); }

 private:
  // Absent until it has been counted.
  using Bounds = std::array<std::optional<uint64_t>, kItems>;

  absl::Status Take(const Peer& peer, Item item, uint64_t more);
  // Everybody's, without a tenant.
  uint64_t Count(Item item, const Tenant* tenant) const;

  const Domains& domains_;
  const Clients& clients_;
  const Shelf& shelf_;
  std::map<Tenant, Bounds> tenants_;
  Bounds all_;
};

}  // namespace mb::core
