#pragma once

#include <sys/types.h>

#include <string>

#include "client/cli/rpc/admin_client.h"
#include "common/events/event_ring.h"

namespace mb::cli {

// Reads an event ring's file without a daemon, for `membroker events --file`. It returns the same
// messages as the Admin service, so that the same code prints both.
class RingFile {
 public:
  static absl::StatusOr<RingFile> Open(const std::string& path);

  const RingSpec& spec() const { return ring_.spec(); }
  v1::RingBounds Bounds() const;
  v1::ReadEventResponse Read(uint64_t sequence) const;

  // Gives `sink` the records from the sequence `since` on, or from the oldest if `since` is zero.
  // With `follow`, it then waits for new records, also in the new file of a restarted daemon, until
  // `sink` returns an error.
  absl::Status ReadEvents(uint64_t since, bool follow, const AdminClient::EventSink& sink);

 private:
  RingFile(std::string path, ino_t inode, EventRing ring);

  // Reads a limited number of records, and moves `next` past them.
  v1::ReadEventsResponse ReadBatch(uint64_t& next, bool follow) const;

  std::string path_;
  ino_t inode_;
  EventRing ring_;
};

}  // namespace mb::cli
