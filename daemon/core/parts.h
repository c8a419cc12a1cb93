#pragma once

#include <utility>

#include "daemon/core/explain/wait_cause.h"
#include "daemon/core/journal_writer.h"
#include "daemon/core/requests/quotas.h"
#include "daemon/core/requests/requests.h"
#include "daemon/core/requests/suspensions.h"
#include "daemon/core/status/inspector.h"

namespace mb::core {

// The objects that make up a Broker, and how they are wired together. They are declared in the
// order of their layers: each uses only those declared before it.
struct Parts {
  // When an event's changes go to the journal, if a Broker::Batch is open.
  enum class Commit { kAtOnce, kWithBatch };

  // Brackets one event: reads the clock when it is made, and calls FinishEvent() when it ends.
  class EventScope {
   public:
    explicit EventScope(Parts& parts, Commit commit = Commit::kAtOnce)
        : parts_(parts), commit_(commit) {
      parts.state.now = parts.state.clock.Now();
    }
    EventScope(const EventScope&) = delete;
    EventScope& operator=(const EventScope&) = delete;
    ~EventScope() { parts_.FinishEvent(commit_); }

   private:
    Parts& parts_;
    const Commit commit_;
  };

  Parts(Settings settings, const Clock& clock, Effects& effects)
      : state(std::move(settings), clock, effects) {}

  void OnLimitsChanged() {
    queue.OnLimitsChanged();
    reclaimer.pressure().OnLimitsChanged();
    reclaimer.spills().OnLimitsChanged();
  }
  // Decides the waiting requests, checks the invariants if that is due, writes the event's changes
  // to the journal, and then sends its answers.
  void FinishEvent(Commit commit);
  // As Broker::CheckInvariants.
  absl::Status CheckInvariants() const;

  CoreState state;
  EventRecorder recorder{state};
  UnmanagedMemory unmanaged{state};
  RefusalHistory refusal_history;
  SegmentCache segment_cache{state, recorder};
  SharedBufferTable buffer_table{state, recorder, segment_cache};
  PendingOpens pending_opens;
  Reclaimer reclaimer{state, recorder, segment_cache, buffer_table};
  Domains domains{state, segment_cache, buffer_table};
  Charges charges{state, recorder, segment_cache, reclaimer, unmanaged};
  WaitQueue queue{state,        recorder,      reclaimer,        unmanaged,
                  buffer_table, pending_opens, DescribeWaitCause};
  Grants grants{state,     recorder, segment_cache, reclaimer,
                unmanaged, charges,  queue,         refusal_history};
  SharedBufferRequests buffer_requests{state, recorder, charges, buffer_table, pending_opens};
  Clients clients{state, recorder, reclaimer, unmanaged, domains, charges, grants, buffer_requests};
  Reissues reissues{state, segment_cache, clients};
  Requests requests{state, recorder, charges, grants, reissues, refusal_history};
  Suspensions suspensions{state, domains, clients, reclaimer.spills(), queue};
  Quotas quotas{domains, clients, buffer_table};
  Inspector inspector{state, domains, queue, reclaimer, refusal_history};
  JournalWriter journal_writer{state, domains, clients, buffer_table};
  uint64_t run_id = 0;
  bool stopped = false;
  bool in_batch = false;
  size_t events_until_check = 0;  // With Settings::check_invariants.
};

}  // namespace mb::core
