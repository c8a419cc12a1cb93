#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "daemon/core/tenant.h"

// What each tenant takes up of the server. docs/limits.md lists the limits.
// Threads: the loop's.
namespace mb::server {

enum class Resource { kConnections, kProcesses, kCalls, kRequestBytes, kFollowers, kReportBytes };
using Amounts = std::array<uint64_t, 6>;  // By Resource.

// Some of a resource, until the lease is destroyed. It may outlast its allotment.
using Lease = std::shared_ptr<const void>;

// One tenant's part. Those who are no operators also share a total.
class Allotment : public std::enable_shared_from_this<Allotment> {
 public:
  struct Total {
    Amounts most{};
    Amounts used{};
  };

  Allotment(core::Tenant tenant, const Amounts& most, std::shared_ptr<Total> all)
      : tenant_(std::move(tenant)), own_{most}, all_(std::move(all)) {}

  // OutOfRange, with the limit and a remedy, if there is not that much left.
  absl::StatusOr<Lease> Take(Resource resource, uint64_t amount = 1);
  // For a connection that only stays to be told why it is refused. Null if too many do.
  Lease TakeRefusal();

 private:
  const core::Tenant tenant_;
  Total own_;
  const std::shared_ptr<Total> all_;  // Null for an operator.
  uint64_t refusals_ = 0;
};

// Finds each tenant's allotment, which lasts for as long as anything refers to it.
class Allotments {
 public:
  // `descriptors` is how many the daemon may open. One user gets at most half, and all three
  // quarters.
  explicit Allotments(uint64_t descriptors);

  std::shared_ptr<Allotment> Of(const core::Peer& peer);

 private:
  Amounts per_user_;
  std::shared_ptr<Allotment::Total> all_users_;
  std::map<core::Tenant, std::weak_ptr<Allotment>> tenants_;
  size_t sweep_at_ = 64;
};

}  // namespace mb::server
