#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/core/cases.h"
#include "daemon/core/clients.h"
#include "daemon/core/domains.h"
#include "daemon/core/wait_queue.h"

namespace mb::core {

DomainInfo InfoOf(const World& world, const Domain& domain);
Usage UsageOf(const Stake& stake, Instant now);

// Whether `subject` covers the process `pid` in `domain`.
bool Covers(const Subject& subject, uint32_t pid, const std::string& domain);
// "pid 12" or "domain 'a'".
std::string Describe(const Subject& subject);

// Answers operators' questions, and changes nothing.
class Inspector {
 public:
  Inspector(const World& world, const Domains& domains, const Clients& clients,
            const WaitQueue& queue, const Reclaimer& reclaimer, const Casebook& casebook);

  DeviceStatus Status(DeviceIndex device) const;
  absl::StatusOr<Explanation> Explain(const Subject& subject, std::optional<uint32_t> uid) const;
  // Empty if no request of `client` is in a queue.
  std::string DescribeWait(const Client& client) const;

 private:
  void ListClients(DeviceIndex device, DeviceStatus& status) const;

  const World& world_;
  const Domains& domains_;
  const Clients& clients_;
  const WaitQueue& queue_;
  const Reclaimer& reclaimer_;
  const Casebook& casebook_;
};

}  // namespace mb::core
