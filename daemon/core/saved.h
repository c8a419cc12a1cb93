#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "daemon/core/records.h"

namespace mb::core {

struct SavedClient {
  ClientRecord record;
  std::map<ChargeId, ChargeRecord> charges;
  std::map<HoldId, HoldRecord> holds;
  std::map<UseId, UseRecord> uses;
  Receipts receipts;
};

struct SavedBuffer {
  BufferRecord record;
  SealRecord seal;  // Its `sealed` is null while the buffer is being filled.
};

// What a sequence of records adds up to.
struct Saved {
  // Takes any record, in any order.
  void Apply(const Record& record);

  // Whether a core could have been in this state. Broker::Restore relies on nothing else.
  absl::Status Check() const;

  DevicesRecord devices;
  CountersRecord counters;
  std::map<std::string, DomainRecord> domains;  // Parents sort first.
  std::map<std::string, uint64_t> generations;  // The latest of each name that was removed.
  // The keys are those that clients refer to, so `peer.process` may be given a new id.
  std::map<ProcessId, ProcessRecord> processes;
  std::map<ClientId, SavedClient> clients;
  std::map<UseId, SavedBuffer> buffers;
};

// The name of the domain over `name`; empty at the top.
inline std::string ParentName(const std::string& name) {
  const size_t slash = name.rfind('/');
  return slash == std::string::npos ? "" : name.substr(0, slash);
}

}  // namespace mb::core
