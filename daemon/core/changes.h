#pragma once

#include <string>
#include <utility>
#include <vector>

#include "daemon/core/records.h"

namespace mb::core {

// What the present event has made, changed or ended, for the Scribe to record when it is over.
// Whoever changes a field that records.h lists must name its owner here, before or after.
struct Changes {
  void Clear() {
    domains.clear();
    processes.clear();
    clients.clear();
    charges.clear();
    holds.clear();
    uses.clear();
    buffers.clear();
    seals.clear();
    receipts.clear();
  }

  std::vector<std::string> domains;
  std::vector<ProcessId> processes;
  std::vector<ClientId> clients;
  std::vector<std::pair<ClientId, ChargeId>> charges;
  std::vector<std::pair<ClientId, HoldId>> holds;
  std::vector<std::pair<ClientId, UseId>> uses;
  std::vector<UseId> buffers;
  std::vector<UseId> seals;
  std::vector<ReceiptRecord> receipts;  // In order, since the oldest go first.
};

}  // namespace mb::core
