#pragma once

#include <string>
#include <utility>
#include <vector>

#include "daemon/core/api/journal_records.h"

namespace mb::core {

// Lists the objects that the present event has made, changed or ended. When the event is over,
// JournalWriter writes a record for each. Code that changes a field which api/journal_records.h
// stores must add the field's owner here, at any time during the event.
struct PendingChanges {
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
  std::vector<std::pair<ClientId, ReuseHoldId>> holds;
  std::vector<std::pair<ClientId, SharedUseId>> uses;
  std::vector<SharedUseId> buffers;
  std::vector<SharedUseId> seals;
  std::vector<ReceiptRecord> receipts;  // In order, since IdempotencyCache drops the oldest first.
};

}  // namespace mb::core
