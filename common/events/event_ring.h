#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/events/event.h"
#include "common/events/ring_format.h"
#include "common/os/guarded_mapping.h"
#include "common/os/unique_fd.h"

namespace mb {

struct RingBounds {
  uint64_t capacity = 0;
  std::optional<uint64_t> first_available;  // Absent while the ring is empty.
  uint64_t next_sequence = 1;
};

enum class ReadState : uint32_t {
  kAvailable = 1,
  kPending,  // Its sequence was taken, but the record is unfinished or the writer died at it.
  kOverwritten,
  kNotYetRecorded,
};

std::string Name(ReadState state);

struct RingRead {
  ReadState state = ReadState::kNotYetRecorded;
  Event event;  // Meaningful only if available.
};

struct RingSpec {
  RingKind kind = RingKind::kFailures;
  DeviceIndex device = 0;
  std::string uuid;
  uint64_t capacity = 0;
};

// "failures-0.ring".
std::string RingFileName(RingKind kind, DeviceIndex device);

// One device's most recent events of one kind, in a file that outlives its writer. The writer maps
// it and readers do not, so neither dies if it is cut short.
// Threads: one for each object; one writer and any number of readers, without locks.
// Invariant: sequences start at 1 and only rise, so a gap reveals lost events.
class EventRing {
 public:
  static constexpr uint64_t kMaxCapacity = uint64_t{1} << 22;

  // Opens `path` as its only writer. The sequences of an earlier ring of the same device go on,
  // with as many of its records as fit. Any other file there is renamed to `path.old-N`. Without
  // room for a new file, the earlier ring goes on as it is.
  static absl::StatusOr<EventRing> Create(const std::string& path, const RingSpec& spec);

  // Opens a ring for reading, whether or not its writer lives.
  static absl::StatusOr<EventRing> Open(const std::string& path);

  // Returns the sequence that the record got. Only for a ring from Create().
  uint64_t Append(const Event& event);

  RingBounds bounds() const;
  RingRead Read(uint64_t sequence) const;
  const RingSpec& spec() const { return spec_; }
  // Why Create() set a file aside, and under what name. Empty if it did not.
  const std::string& displaced() const { return displaced_; }

  // Whether it has found its file cut short or overwritten. The records that were missing then
  // read as overwritten, and a writer goes on in memory.
  bool cut_short() const { return cut_short_; }
  // Gives such a writer a new file.
  absl::Status Rebuild(const std::string& path);

 private:
  EventRing(UniqueFd file, RingSpec spec) : file_(std::move(file)), spec_(std::move(spec)) {}

  static absl::StatusOr<EventRing> CreateEmpty(const std::string& path, const RingSpec& spec);
  void ContinueFrom(const EventRing& earlier);
  // Makes a reader the writer of its file, which must be this user's. Returns whether it could.
  bool TakeOver(const std::string& path);
  // The writer's.
  ring_format::Header& header() const;
  ring_format::Slot& SlotOf(uint64_t sequence) const;
  void CheckMapping() const;

  // These take the mapping if there is one, and else read the file.
  bool Fetch(void* target, size_t size, size_t offset) const;
  size_t OffsetOf(uint64_t sequence) const;

  UniqueFd file_;                            // The writer keeps it locked.
  std::unique_ptr<GuardedMapping> mapping_;  // Null for a reader.
  RingSpec spec_;
  std::string displaced_;
  // As a reader last read them, or as the writer keeps them whatever becomes of the file.
  mutable uint64_t next_sequence_ = 1;
  mutable uint64_t lost_before_ = 0;
  mutable bool cut_short_ = false;
};

}  // namespace mb
