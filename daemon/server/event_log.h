#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/events/event_ring.h"
#include "daemon/server/call.h"
#include "daemon/server/event_loop.h"
#include "daemon/server/file_watch.h"
#include "daemon/state/file_identity.h"

namespace mb::server {

// Whether a caller may see a record: an operator sees all, and a user those of no other user.
// Through a listener, that is only within its domain.
bool MaySee(const core::Peer& reader, const Event& event);

// Both rings of every device, and the streams that read them. A stream is only a cursor into the
// rings, so one that reads slowly costs no memory, delays nobody and learns what it lost.
// Ownership: borrows its constructor's arguments, and must live for as long as the loop runs.
// Threads: the loop's.
class EventLog {
 public:
  struct Query {
    RingKind ring = RingKind::kFailures;
    std::optional<DeviceIndex> device;  // Absent means all, merged by time.
    std::optional<uint64_t> since;      // Absent means from now on; zero, from the oldest.
    bool follow = false;                // Then the first message comes at once, even if empty.
    size_t batch = 1;                   // The most records in one message.
    // Sends `events`, before which `lost` records were overwritten unread.
    void (*send)(Call& call, const std::vector<Event>& events, uint64_t lost) = nullptr;
    std::function<bool()> lasts;  // If given, the stream ends once this is false.
  };

  EventLog(EventLoop& loop, FileWatch& files) : loop_(loop), files_(files) {}

  // Creates or continues a ring in `folder`. The members of `readers` may read its file.
  absl::Status Open(const std::string& folder, const RingSpec& spec, std::optional<gid_t> readers);
  // Replaces `readers` for all of them.
  void LetRead(std::optional<gid_t> readers);
  // Gives each ring whose file was deleted or replaced a new one, with all of its records.
  absl::Status Repair();

  const EventRing& ring(RingKind kind, DeviceIndex device) const {
    return rings_.at({kind, device});
  }
  void Record(RingKind kind, const Event& event);
  // The records that followers have lost so far, counted once for each follower.
  uint64_t lost(RingKind kind) const { return lost_.at(kind); }

  // Serves `call` with the records that its caller may see.
  absl::Status Stream(const CallPtr& call, const Query& query);
  // Some stream has more to send, or may no longer last.
  void PumpAllSoon();
  // The same at once, rather than a few streams at each turn of the loop.
  void PumpAll();

 private:
  struct Cursor {
    const EventRing* ring;
    uint64_t next;
    uint64_t end;  // One past the last sequence to send.
  };
  struct Reader {
    CallPtr call;
    Query query;
    std::vector<Cursor> cursors;
    bool greeted = false;
    Lease place;
  };

  static std::optional<Event> TakeOldest(std::vector<Cursor>& cursors, uint64_t& lost);
  void RebuildCutShort(EventRing& ring);
  absl::Status WriteNewFile(EventRing& ring);
  void Pump(uint64_t id);
  void PumpFrom(uint64_t first);

  EventLoop& loop_;
  FileWatch& files_;
  std::map<std::pair<RingKind, DeviceIndex>, EventRing> rings_;
  std::map<std::string, state::FileIdentity> ring_files_;  // By path.
  std::string folder_;
  std::optional<gid_t> file_readers_;
  Instant next_rebuild_;
  std::map<uint64_t, Reader> readers_;
  std::map<RingKind, uint64_t> lost_ = {{RingKind::kFailures, 0}, {RingKind::kActivity, 0}};
  uint64_t last_reader_ = 0;
  bool pump_due_ = false;  // Another round of all readers is needed.
  bool pumping_ = false;
};

}  // namespace mb::server
