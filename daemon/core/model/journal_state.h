#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "daemon/core/api/journal_records.h"

// The core's state as read back from the journal, from which a restarted daemon restores it.
namespace mb::core {

// A client, and all that belongs to it.
struct JournaledClient {
  ClientRecord record;
  std::map<ChargeId, ChargeRecord> charges;
  std::map<ReuseHoldId, HoldRecord> holds;
  std::map<SharedUseId, UseRecord> uses;
  IdempotencyCache receipts;
};

struct JournaledBuffer {
  BufferRecord record;
  SealRecord seal;  // Its `sealed` is null while the buffer is being filled.
};

// The state that a journal describes, built by applying its records one after another.
// Broker::Restore turns it back into a live core.
struct JournalState {
  // Accepts any record at any time. Check() tells afterwards whether they fit together.
  void Apply(const Record& record);

  // Checks that a core could have been in this state, which makes it safe to restore.
  absl::Status Check() const;

  DevicesRecord devices;
  CountersRecord counters;
  std::map<std::string, DomainRecord> domains;  // Parents sort first.
  std::map<std::string, uint64_t> generations;  // The latest of each name that was removed.
  // Clients refer to a process by its key here, so the server may give `peer.process` a new id.
  std::map<ProcessId, ProcessRecord> processes;
  std::map<ClientId, JournaledClient> clients;
  std::map<SharedUseId, JournaledBuffer> buffers;
};

// The name of the domain over `name`; empty at the top.
inline std::string ParentName(const std::string& name) {
  const size_t slash = name.rfind('/');
  return slash == std::string::npos ? "" : name.substr(0, slash);
}

}  // namespace mb::core
