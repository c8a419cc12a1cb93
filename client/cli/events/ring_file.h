#pragma once

#include <sys/types.h>

#include <string>

#include "client/cli/rpc/admin_client.h"
#include "common/events/event_ring.h"

namespace mb::cli {

// Answers from a ring's file what the Admin service would answer from the ring, with no daemon.
class RingFile {
 public:
  static absl::StatusOr<RingFile> Open(const std::string& path);

  const RingSpec& spec() const { return ring_.spec(); }
  v1::RingBounds Bounds() const;
  v1::ReadEventResponse Read(uint64_t sequence) const;

  // Gives `sink` the records from `since` on, or from the oldest if that is zero. Following goes on
  // into the file of a restarted daemon, and ends only when `sink` fails.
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
