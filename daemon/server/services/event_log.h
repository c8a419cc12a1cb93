#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/events/event_ring.h"
#include "daemon/server/lifecycle/file_watch.h"
#include "daemon/server/rpc/call.h"
#include "daemon/server/runtime/event_loop.h"
#include "daemon/state/file_identity.h"

// Stores the daemon's event records, and streams them to the readers who may see them.
namespace mb::server {

// Whether `reader` may see a record. An operator sees all, and a user sees all but other users'. A
// user who came through a listener sees only those within the listener's domain.
bool MaySee(const core::Peer& reader, const Event& event);

// Owns each device's two ring files of event records, failures and activity, and serves the streams
// that read them. A stream is only a cursor into the rings, so one that reads slowly costs no
// memory, delays nobody and learns how many records it lost.
// Ownership: borrows its constructor's arguments, and must live for as long as the loop runs.
// Threads: only the event loop's.
class EventLog {
 public:
  struct Query {
    RingKind ring = RingKind::kFailures;
    std::optional<DeviceIndex> device;  // Absent means all, merged by time.
    std::optional<uint64_t> since;      // Absent means from now on; zero, from the oldest.
    // Wait for new records. The first message then comes at once, even if empty.
    bool follow = false;
    size_t batch = 1;  // The most records in one message.
    // Sends `events`, before which `lost` records were overwritten unread.
    void (*send)(Call& call, const std::vector<Event>& events, uint64_t lost) = nullptr;
    std::function<bool()> keep_open;  // If given, the stream ends once this is false.
  };

  EventLog(EventLoop& loop, FileWatch& files) : loop_(loop), files_(files) {}

  // Creates or continues a ring in `folder`. The members of `readers` may read its file.
  absl::Status Open(const std::string& folder, const RingSpec& spec, std::optional<gid_t> readers);
  // Changes the group that may read the ring files.
  void SetReaderGroup(std::optional<gid_t> readers);
  // Gives each ring whose file was deleted or replaced a new one, with all of its records.
  absl::Status Repair();

  const EventRing& ring(RingKind kind, DeviceIndex device) const {
    return rings_.at({kind, device});
  }
  void Record(RingKind kind, const Event& event);
  // The number of records that were overwritten before a following stream had read them, counted
  // once for each stream.
  uint64_t lost(RingKind kind) const { return lost_.at(kind); }

  // Serves `call` with the records that its caller may see.
  absl::Status Stream(const CallPtr& call, const Query& query);
  // Sends every stream its new records, and ends those whose `keep_open` is false. It serves a few
  // streams at each turn of the event loop.
  void SendToAllSoon();
  // Does the same at once, for all streams.
  void SendToAll();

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
    bool sent_first = false;
    QuotaLease lease;
  };

  static std::optional<Event> TakeOldest(std::vector<Cursor>& cursors, uint64_t& lost);
  void RebuildCutShort(EventRing& ring);
  absl::Status WriteNewFile(EventRing& ring);
  void SendToReader(uint64_t id);
  void SendToReadersFrom(uint64_t first);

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
  bool round_due_ = false;  // Another round of all readers is needed.
  bool round_running_ = false;
};

}  // namespace mb::server
