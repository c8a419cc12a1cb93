#include "daemon/server/services/event_log.h"

#include <fcntl.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/set_aside.h"
#include "daemon/base/log.h"
#include "daemon/core/model/access.h"

namespace mb::server {
namespace {

// How many records one reader may look at before the loop turns to other work.
constexpr size_t kRecordsPerTurn = 256;
constexpr size_t kReadersPerTurn = 8;

constexpr const char* kAclAttribute = "system.posix_acl_access";
constexpr Duration kBetweenRebuilds = std::chrono::seconds(10);

std::string RingPath(const std::string& folder, const RingSpec& spec) {
  return folder + "/" + RingFileName(spec.kind, spec.device);
}

// For a daemon that is not in the group, and so cannot give it the file.
bool ShareByAcl(const std::string& path, gid_t readers) {
  constexpr auto kNobody = static_cast<uint32_t>(ACL_UNDEFINED_ID);
  const struct {
    posix_acl_xattr_header header;
    std::array<posix_acl_xattr_entry, 5> entries;
  } acl = {{POSIX_ACL_XATTR_VERSION},
           {{{ACL_USER_OBJ, ACL_READ | ACL_WRITE, kNobody},
             {ACL_GROUP_OBJ, 0, kNobody},
             {ACL_GROUP, ACL_READ, readers},
             {ACL_MASK, ACL_READ, kNobody},
             {ACL_OTHER, 0, kNobody}}}};
  return lsetxattr(path.c_str(), kAclAttribute, &acl, sizeof acl, 0) == 0;
}

void ShareRing(const std::string& path, std::optional<gid_t> readers) {
  // The members of the daemon's own group are no operators, nor are those of an earlier
  // admin_group.
  lremovexattr(path.c_str(), kAclAttribute);
  fchmodat(AT_FDCWD, path.c_str(), 0600, AT_SYMLINK_NOFOLLOW);
  if (!readers) return;
  const bool given = lchown(path.c_str(), static_cast<uid_t>(-1), *readers) == 0 &&
                     fchmodat(AT_FDCWD, path.c_str(), 0640, AT_SYMLINK_NOFOLLOW) == 0;
  const int error = errno;
  if (given || ShareByAcl(path, *readers)) return;
  LogWarning(
      std::string(ErrnoError(error, "admin_group cannot be given " + Quote(path)).message()));
}

void LogRecord(const Event& event) {
  std::string text = absl::StrFormat("device %d: %s", event.device, Name(event.kind));
  if (const auto bytes = event.failure ? event.failure->requested : event.bytes) {
    text += " of " + FormatBytes(*bytes);
  }
  if (event.pid) text += absl::StrFormat(" by pid %d", *event.pid);
  if (!event.domain.empty()) text += " in " + Quote(event.domain);
  if (event.failure) text += " (" + Name(event.failure->reason) + ")";
  LogDebug(text);
}

}  // namespace

bool MaySee(const core::Peer& reader, const Event& event) {
  return core::MaySeeDetails(reader, event.uid.value_or(reader.uid), event.domain);
}

absl::Status EventLog::Open(const std::string& folder, const RingSpec& spec,
                            std::optional<gid_t> readers) {
  const std::string path = RingPath(folder, spec);
  MB_ASSIGN_OR_RETURN(EventRing ring, EventRing::Create(path, spec));
  if (!ring.displaced().empty()) LogWarning(ring.displaced());
  folder_ = folder;
  file_readers_ = readers;
  ShareRing(path, readers);
  ring_files_[path] = state::FileIdentity::At(path);
  rings_.emplace(std::pair(spec.kind, spec.device), std::move(ring));
  return absl::OkStatus();
}

void EventLog::SetReaderGroup(std::optional<gid_t> readers) {
  if (std::exchange(file_readers_, readers) == readers) return;
  for (const auto& [path, file] : ring_files_) {
    if (file.IsAt(path)) ShareRing(path, readers);
  }
}

absl::Status EventLog::Repair() {
  for (auto& [key, ring] : rings_) {
    const std::string path = RingPath(folder_, ring.spec());
    if (ring_files_.at(path).IsAt(path)) continue;
    SetAside(path).IgnoreError();
    MB_RETURN_IF_ERROR(WriteNewFile(ring));
    LogRestoredFile(path);
  }
  return absl::OkStatus();
}

absl::Status EventLog::WriteNewFile(EventRing& ring) {
  const std::string path = RingPath(folder_, ring.spec());
  MB_RETURN_IF_ERROR(ring.Rebuild(path));
  ShareRing(path, file_readers_);
  ring_files_[path] = state::FileIdentity::At(path);
  return absl::OkStatus();
}

void EventLog::Record(RingKind kind, const Event& event) {
  if (IsLogged(LogLevel::kDebug)) LogRecord(event);
  EventRing& ring = rings_.at({kind, event.device});
  ring.Append(event);
  if (ring.cut_short() && SystemClock().Now() >= next_rebuild_ && files_.EnsureLock()) {
    RebuildCutShort(ring);
  }
  SendToAllSoon();
}

void EventLog::RebuildCutShort(EventRing& ring) {
  const std::string path = RingPath(folder_, ring.spec());
  const absl::Status status = WriteNewFile(ring);
  LogWarning(Quote(path) + " was cut short, and its records are lost; keep it from log rotation" +
             (status.ok() ? "" : "; " + std::string(status.message())));
  if (!status.ok()) next_rebuild_ = SystemClock().Now() + kBetweenRebuilds;
}

absl::Status EventLog::Stream(const CallPtr& call, const Query& query) {
  MB_ASSIGN_OR_RETURN(QuotaLease lease, call->identity().quota->Take(ServerResource::kFollowers));
  const uint64_t id = ++last_reader_;
  Reader& reader = readers_[id] = {.call = call, .query = query, .lease = std::move(lease)};
  for (const auto& [key, ring] : rings_) {
    if (key.first != query.ring || key.second != query.device.value_or(key.second)) continue;
    const RingBounds bounds = ring.bounds();
    const uint64_t since = query.since.value_or(bounds.next_sequence);
    reader.cursors.push_back(
        {&ring, since == 0 ? bounds.first_available.value_or(bounds.next_sequence) : since,
         query.follow ? std::numeric_limits<uint64_t>::max() : bounds.next_sequence});
  }
  call->OnAbandoned([this, id] { readers_.erase(id); });
  call->OnDrained([this, id] { SendToReader(id); });
  SendToReader(id);
  return absl::OkStatus();
}

std::optional<Event> EventLog::TakeOldest(std::vector<Cursor>& cursors, uint64_t& lost) {
  std::optional<Event> oldest;
  Cursor* source = nullptr;
  for (Cursor& cursor : cursors) {
    const RingBounds bounds = cursor.ring->bounds();
    const uint64_t end = std::min(cursor.end, bounds.next_sequence);
    if (const uint64_t first = std::min(bounds.first_available.value_or(end), end);
        cursor.next < first) {
      lost += first - std::exchange(cursor.next, first);
    }
    // This thread is the writer, so a record is only pending if an earlier daemon died at it.
    for (; cursor.next < end; ++cursor.next, ++lost) {
      RingRead read = cursor.ring->Read(cursor.next);
      if (read.state != ReadState::kAvailable) continue;
      if (!oldest || read.event.wall_ns < oldest->wall_ns) {
        oldest = std::move(read.event);
        source = &cursor;
      }
      break;
    }
  }
  if (source != nullptr) ++source->next;
  return oldest;
}

void EventLog::SendToReader(uint64_t id) {
  const auto found = readers_.find(id);
  if (found == readers_.end()) return;
  Reader& reader = found->second;
  if (reader.query.keep_open && !reader.query.keep_open()) {
    reader.call->Finish(absl::OkStatus());
    return void(readers_.erase(found));
  }
  if (reader.call->backlog() > 0) return;

  std::vector<Event> events;
  uint64_t lost = 0;
  bool caught_up = false;
  for (size_t seen = 0; !caught_up && seen < kRecordsPerTurn && events.size() < reader.query.batch;
       ++seen) {
    std::optional<Event> event = TakeOldest(reader.cursors, lost);
    caught_up = !event;
    if (event && MaySee(reader.call->identity().peer, *event)) events.push_back(*std::move(event));
  }

  // Records that were gone before a follower's first message do not count as lost.
  if (reader.sent_first) lost_[reader.query.ring] += lost;
  const bool is_first = reader.query.follow && !std::exchange(reader.sent_first, true);
  if (is_first || lost > 0 || !events.empty()) {
    reader.query.send(*reader.call, events, lost);
  } else if (!caught_up) {
    SendToAllSoon();
  }
  if (caught_up && !reader.query.follow) {
    reader.call->Finish(absl::OkStatus());
    readers_.erase(found);
  }
}

void EventLog::SendToAllSoon() {
  round_due_ = !readers_.empty();
  if (round_due_ && !std::exchange(round_running_, true))
    loop_.Post([this] { SendToReadersFrom(0); });
}

void EventLog::SendToAll() {
  for (auto reader = readers_.begin(); reader != readers_.end();) SendToReader((reader++)->first);
}

void EventLog::SendToReadersFrom(uint64_t first) {
  if (first == 0) round_due_ = false;
  auto reader = readers_.lower_bound(first);
  for (size_t count = 0; count < kReadersPerTurn && reader != readers_.end(); ++count) {
    SendToReader((reader++)->first);
  }
  const uint64_t next = reader == readers_.end() ? 0 : reader->first;
  round_running_ = next != 0 || round_due_;
  if (round_running_) loop_.Post([this, next] { SendToReadersFrom(next); });
}

}  // namespace mb::server
