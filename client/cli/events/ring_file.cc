#include "client/cli/events/ring_file.h"

#include <sys/stat.h>

#include <chrono>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cli/base/output.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

constexpr int kRecordsPerBatch = 1024;
// The writer's stores to a mapped file raise no notification.
constexpr std::chrono::milliseconds kFollowPollInterval{50};

// Zero if there is no such file.
ino_t InodeOf(const std::string& path) {
  struct stat about {};
  return stat(path.c_str(), &about) == 0 ? about.st_ino : 0;
}

}  // namespace

RingFile::RingFile(std::string path, ino_t inode, EventRing ring)
    : path_(std::move(path)), inode_(inode), ring_(std::move(ring)) {}

absl::StatusOr<RingFile> RingFile::Open(const std::string& path) {
  const ino_t inode = InodeOf(path);
  MB_ASSIGN_OR_RETURN(EventRing ring, EventRing::Open(path));
  return RingFile(path, inode, std::move(ring));
}

v1::RingBounds RingFile::Bounds() const {
  const RingBounds bounds = ring_.bounds();
  v1::RingBounds wire;
  wire.set_capacity(bounds.capacity);
  if (bounds.first_available) wire.set_first_available_sequence(*bounds.first_available);
  wire.set_next_sequence(bounds.next_sequence);
  return wire;
}

v1::ReadEventResponse RingFile::Read(uint64_t sequence) const {
  const RingRead read = ring_.Read(sequence);
  v1::ReadEventResponse response;
  response.set_state(static_cast<v1::ReadState>(read.state));
  if (read.state == ReadState::kAvailable) *response.mutable_event() = ToWire(read.event);
  return response;
}

v1::ReadEventsResponse RingFile::ReadBatch(uint64_t& next, bool follow) const {
  v1::ReadEventsResponse batch;
  const RingBounds bounds = ring_.bounds();
  if (const uint64_t first = bounds.first_available.value_or(bounds.next_sequence); next < first) {
    batch.set_lost(first - next);
    next = first;
  }
  for (; next < bounds.next_sequence && batch.events_size() < kRecordsPerBatch; ++next) {
    const RingRead read = ring_.Read(next);
    if (read.state == ReadState::kAvailable) {
      *batch.add_events() = ToWire(read.event);
    } else if (read.state != ReadState::kPending) {
      batch.set_lost(batch.lost() + 1);
    } else if (follow && next + 1 == bounds.next_sequence) {
      break;  // The newest record may yet be finished.
    } else {
      Warn(absl::StrCat("record ", next, " is pending: its writer has not finished it"));
    }
  }
  return batch;
}

absl::Status RingFile::ReadEvents(uint64_t since, bool follow, const AdminClient::EventSink& sink) {
  const RingBounds start = ring_.bounds();
  uint64_t next = since != 0 ? since : start.first_available.value_or(start.next_sequence);
  while (follow || next < start.next_sequence) {
    const uint64_t before = next;
    MB_RETURN_IF_ERROR(sink(ReadBatch(next, follow)));
    if (ring_.cut_short() && !follow) {
      return absl::FailedPreconditionError(
          absl::StrCat("the ring file ", Quote(path_), " was cut short while it was being read"));
    }
    if (next != before) continue;
    if (!follow) break;
    std::this_thread::sleep_for(kFollowPollInterval);
    if (const ino_t inode = InodeOf(path_); inode != 0 && inode != inode_) {
      const uint64_t end = ring_.bounds().next_sequence;
      const std::string uuid = spec().uuid;
      MB_ASSIGN_OR_RETURN(*this, Open(path_));
      if (spec().uuid != uuid || ring_.bounds().next_sequence < end) next = 1;  // It began anew.
    }
  }
  return absl::OkStatus();
}

}  // namespace mb::cli
