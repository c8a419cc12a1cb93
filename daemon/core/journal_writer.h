#pragma once

#include <vector>

#include "daemon/core/domains/domains.h"
#include "daemon/core/memory/shared_buffer_table.h"
#include "daemon/core/requests/clients.h"

namespace mb::core {

// Writes the core's state to the journal, from which the next daemon restores it. At the end of
// each event it turns CoreState::changes into records, appends them as one unit, and only then
// sends the event's answers.
// Invariant: nobody is told of a grant, a seal or a use that the journal lacks.
class JournalWriter {
 public:
  JournalWriter(CoreState& state, const Domains& domains, const Clients& clients,
                const SharedBufferTable& buffer_table)
      : state_(state), domains_(domains), clients_(clients), buffer_table_(buffer_table) {}

  // Starts the journal: nothing is written before this call, and the next Commit() writes
  // everything.
  void Begin();
  // Ends an event.
  void Commit();

  // Whether the journal lacks some changes, because it could not be written.
  bool behind() const { return behind_; }
  Instant NextTick() const { return rewrite_at_; }

  // Gives `sink` the records of the whole state.
  void Dump(RecordSink sink) const;

 private:
  void Write();
  void Rewrite();
  void Collect(PendingChanges& changes);
  void CollectOwnParts(PendingChanges& changes);
  CountersRecord Counters() const { return {id_limit_, domains_.jobs_made()}; }

  CoreState& state_;
  const Domains& domains_;
  const Clients& clients_;
  const SharedBufferTable& buffer_table_;
  bool begun_ = false;
  bool behind_ = false;
  Instant rewrite_at_ = kNever;
  uint64_t id_limit_ = 0;
  uint64_t jobs_recorded_ = 0;
  std::vector<Record> records_;  // Kept for its capacity.
};

}  // namespace mb::core
