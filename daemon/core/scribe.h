#pragma once

#include <vector>

#include "daemon/core/clients.h"
#include "daemon/core/domains.h"
#include "daemon/core/shelf.h"

namespace mb::core {

// Ends each event: gives its changes to the journal as one, and only then lets its answers out.
// Invariant: nobody is told of a grant, a seal or a use that the journal lacks.
class Scribe {
 public:
  Scribe(World& world, const Domains& domains, const Clients& clients, const Shelf& shelf)
      : world_(world), domains_(domains), clients_(clients), shelf_(shelf) {}

  // Nothing is journalled before this. The next Commit() writes everything.
  void Begin();
  void Commit();

  // The journal lacks some changes.
  bool behind() const { return behind_; }
  Instant NextTick() const { return rewrite_at_; }

  // The whole state.
  void Dump(RecordSink sink) const;
  std::vector<Record> Snapshot() const;

 private:
  void Write();
  void Rewrite();
  void Collect(Changes& changes);
  void CollectOwnParts(Changes& changes);
  CountersRecord Counters() const { return {id_limit_, domains_.jobs_made()}; }

  World& world_;
  const Domains& domains_;
  const Clients& clients_;
  const Shelf& shelf_;
  bool begun_ = false;
  bool behind_ = false;
  Instant rewrite_at_ = kNever;
  uint64_t id_limit_ = 0;
  uint64_t jobs_recorded_ = 0;
  std::vector<Record> records_;  // Kept for its capacity.
};

}  // namespace mb::core
