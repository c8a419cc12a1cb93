#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/server/file_watch.h"
#include "daemon/server/process_table.h"
#include "daemon/state/journal.h"

namespace mb::server {

// Takes over from the last daemon on a socket, and keeps the journal for the next. It tells the log
// what it found, and when the journal runs out of room.
// Ownership: borrows `files`.
// Threads: the loop's.
class Recovery {
 public:
  explicit Recovery(FileWatch& files) : files_(files) {}

  // Call it once the socket is claimed and the devices run, before anybody can connect. It fails
  // only if a journal that it cannot use is in the way.
  absl::Status Restore(const std::string& socket, core::Broker& broker, ProcessTable& processes,
                       const std::set<ChargeId>& at_hand);

  // As in core::Effects.
  bool Append(const std::vector<core::Record>& changes);
  core::Rewritten Rewrite(core::RecordSource state);

  // Writes the journal again if its file is lost or lacks changes. Call it between events.
  void Repair(const core::Broker& broker);

 private:
  absl::StatusOr<state::JournalContents> Read() const;

  FileWatch& files_;
  std::optional<state::Journal> journal_;
  bool incomplete_ = false;  // Changes were left out while the daemon had no lock.
  absl::Status logged_;
};

}  // namespace mb::server
