#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/server/lifecycle/file_watch.h"
#include "daemon/server/peers/process_table.h"
#include "daemon/state/journal.h"

namespace mb::server {

// Restores the core from the journal that the last daemon on this socket left, and writes the
// journal for the next daemon. It logs what it restored, and when the journal runs out of room.
// Ownership: borrows `files`.
// Threads: only the event loop's.
class JournalRecovery {
 public:
  explicit JournalRecovery(FileWatch& files) : files_(files) {}

  // Call it once the socket is claimed and the devices run, before anybody can connect.
  // `stored_buffers` are the shared buffers whose descriptors systemd kept. A journal that cannot
  // be used is set aside, and is an error only if that fails.
  absl::Status Restore(const std::string& socket, core::Broker& broker, ProcessTable& processes,
                       const std::set<ChargeId>& stored_buffers);

  // These two implement the methods of core::Effects with the same names.
  bool Append(const std::vector<core::Record>& changes);
  core::RewriteResult Rewrite(core::RecordSource state);

  // Writes the journal again if its file is lost or lacks changes. Call it between events.
  void Repair(const core::Broker& broker);

 private:
  absl::StatusOr<state::JournalContents> Read() const;
  // Renames a journal that cannot be restored, and logs why.
  absl::Status SetAsideUnusable(const absl::Status& why) const;

  FileWatch& files_;
  std::optional<state::Journal> journal_;
  bool incomplete_ = false;  // Changes were left out while the daemon had no lock.
  absl::Status logged_;
};

}  // namespace mb::server
