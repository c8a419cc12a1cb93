#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "daemon/core/api/messages.h"

// What the core knows about one client's spilling on one device. SpillTracker keeps it.
namespace mb::core {

// A Spill notice that has no answer yet.
struct SpillAsk {
  AskId id{};
  Bytes owed;  // What is left of the notice's `bytes`.
  Bytes most;  // What is left of its `most_bytes`.
  Instant due{};
  // Nothing was heard of the client by `due`, so nobody counts on `owed` until it speaks again.
  bool overdue = false;
  bool even_if_busy = false;
};

// The part of a restore that is still to be asked for, after a grant of the rest.
struct PartialRestore {
  Bytes rest;
  Instant arrival{};  // The place in the queue that it keeps.
  Instant until{};    // Until then it also keeps room from later restores.
};

struct SpillState {
  // From the client's latest update.
  bool reported = false;  // It is in Device::spillers.
  Bytes movable;
  Bytes reported_spilled;
  Bytes host;
  Bytes kept;
  Bytes exported;
  std::string why_unmovable;
  Instant idle_since = kNever;  // kNever while it is busy.

  // The parts of `reported_spilled` that are in the client's reservation too: those that it has yet
  // to shrink by, and those that were granted and that it is copying back. The ledger counts both
  // as held, and only the remainder as spilled.
  Bytes leaving;
  Bytes returning;

  std::optional<SpillAsk> ask;
  Bytes
      host_limit;  // What its latest Spill allows `host` to rise to, while it may still act on it.
  std::optional<PartialRestore> partial;
  std::optional<Instant> drop_due;  // When its answer to DropKeptCopies is due.

  // Of its latest answer.
  SpillOutcome outcome = SpillOutcome::kDone;
  AskId answered{};
  uint32_t failures = 0;  // The answers in a row that brought too little.
  Instant retry_at{};     // It is not asked before then.
  Instant granted_at{};   // When it last got memory or restored some, unless idle since.
};

inline bool IsUnderWay(const SpillState& spill) { return spill.ask && !spill.ask->overdue; }

// What the client takes of the host budget.
inline Bytes HostCommitted(const SpillState& spill) {
  return std::max(spill.host, spill.host_limit);
}

}  // namespace mb::core
