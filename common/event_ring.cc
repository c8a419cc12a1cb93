#include "common/event_ring.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "absl/strings/str_format.h"
#include "common/set_aside.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace mb {
namespace {

using ring_format::Header;
using ring_format::Slot;

// No daemon gets this far, and a ring that went on from beyond it could wrap around.
constexpr uint64_t kLastSequence = uint64_t{1} << 63;

// Readers race the writer by design, so every shared word is accessed atomically. Acquire and
// release on each word order it against the slot's sequence without a fence.
uint64_t Load(uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
void Store(uint64_t& word, uint64_t value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

size_t FileSize(uint64_t capacity) { return sizeof(Header) + capacity * sizeof(Slot); }

absl::StatusOr<RingSpec> ReadSpec(int file, const std::string& path) {
  Header header{};
  struct stat about {};
  if (fstat(file, &about) != 0) return ErrnoError(errno, "cannot read " + Quote(path));
  if (pread(file, &header, sizeof header, 0) != sizeof header ||
      header.magic != ring_format::kMagic) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is not a ring file; they are named like failures-0.ring, beside the socket",
        Quote(path)));
  }
  if (header.version != ring_format::kVersion) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has ring format %d, and this membroker reads format %d; upgrade it",
                        Quote(path), header.version, ring_format::kVersion));
  }
  if (header.slot_size != sizeof(Slot) || header.capacity == 0 ||
      header.capacity > EventRing::kMaxCapacity || header.next_sequence == 0 ||
      header.next_sequence > kLastSequence || header.lost_before > header.next_sequence ||
      static_cast<size_t>(about.st_size) < FileSize(header.capacity)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the ring file %s is cut short or damaged", Quote(path)));
  }
  return RingSpec{header.kind, header.device,
                  std::string(header.uuid.data(), strnlen(header.uuid.data(), header.uuid.size())),
                  header.capacity};
}

}  // namespace

std::string Name(ReadState state) {
  switch (state) {
    case ReadState::kAvailable:
      return "available";
    case ReadState::kPending:
      return "pending";
    case ReadState::kOverwritten:
      return "overwritten";
    case ReadState::kNotYetRecorded:
      return "not_yet_recorded";
  }
  return absl::StrFormat("unknown(%d)", Raw(state));
}

std::string RingFileName(RingKind kind, DeviceIndex device) {
  return absl::StrFormat("%s-%d.ring", Name(kind), device);
}

void EventRing::Unmapper::operator()(Header* header) const { munmap(header, size); }

EventRing::EventRing(UniqueFd file, Mapping header, RingSpec spec)
    : file_(std::move(file)), header_(std::move(header)), spec_(std::move(spec)) {}

absl::StatusOr<EventRing> EventRing::Map(UniqueFd file, const std::string& path, RingSpec spec,
                                         int protection) {
  const size_t size = FileSize(spec.capacity);
  void* address = mmap(nullptr, size, protection, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) return ErrnoError(errno, "cannot map " + Quote(path));
  return EventRing(std::move(file), Mapping(static_cast<Header*>(address), Unmapper{size}),
                   std::move(spec));
}

absl::StatusOr<EventRing> EventRing::Open(const std::string& path) {
  UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) return ErrnoError(errno, "cannot open " + Quote(path));
  MB_ASSIGN_OR_RETURN(RingSpec spec, ReadSpec(file.get(), path));
  return Map(std::move(file), path, std::move(spec), PROT_READ);
}

absl::StatusOr<EventRing> EventRing::CreateEmpty(const std::string& path, const RingSpec& spec) {
  unlink(path.c_str());
  UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0640));
  if (!file || flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    return ErrnoError(errno, "cannot create " + Quote(path));
  }
  // Taking the blocks now turns a full disk into an error here rather than a SIGBUS later.
  const auto size = static_cast<off_t>(FileSize(spec.capacity));
  if (const int error = posix_fallocate(file.get(), 0, size); error != 0) {
    unlink(path.c_str());
    return ErrnoError(error, "cannot make room for " + Quote(path));
  }
  MB_ASSIGN_OR_RETURN(EventRing ring, Map(std::move(file), path, spec, PROT_READ | PROT_WRITE));
  *ring.header_ = {.magic = ring_format::kMagic,
                   .version = ring_format::kVersion,
                   .slot_size = sizeof(Slot),
                   .capacity = spec.capacity,
                   .kind = spec.kind,
                   .device = spec.device,
                   .next_sequence = 1};
  spec.uuid.copy(ring.header_->uuid.data(), ring.header_->uuid.size());
  return ring;
}

absl::StatusOr<EventRing> EventRing::Create(const std::string& path, const RingSpec& spec) {
  if (spec.capacity == 0 || spec.capacity > kMaxCapacity) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a ring holds 1 to %d records, not %d", kMaxCapacity, spec.capacity));
  }
  const absl::StatusOr<EventRing> earlier = Open(path);
  if (earlier.ok() && flock(earlier->file_.get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "another daemon writes to %s; give each daemon's socket a folder of its own", Quote(path)));
  }
  if (absl::IsPermissionDenied(earlier.status())) return earlier.status();

  // The ring is built beside its final name, so a reader never sees half a file.
  const std::string draft = path + ".new";
  MB_ASSIGN_OR_RETURN(EventRing ring, CreateEmpty(draft, spec));
  if (earlier.ok() && earlier->spec_.kind == spec.kind && earlier->spec_.uuid == spec.uuid) {
    ring.ContinueFrom(*earlier);
  } else if (absl::Status moved = SetAside(path).status();
             !moved.ok() && !absl::IsNotFound(moved)) {
    return moved;
  }
  if (std::rename(draft.c_str(), path.c_str()) != 0) {
    return ErrnoError(errno, "cannot create " + Quote(path));
  }
  return ring;
}

void EventRing::ContinueFrom(const EventRing& earlier) {
  const RingBounds old = earlier.bounds();
  header_->next_sequence = old.next_sequence;
  header_->lost_before = old.first_available.value_or(old.next_sequence);
  for (uint64_t sequence = bounds().first_available.value_or(old.next_sequence);
       sequence < old.next_sequence; ++sequence) {
    SlotOf(sequence) = earlier.SlotOf(sequence);
  }
}

Slot& EventRing::SlotOf(uint64_t sequence) const {
  return reinterpret_cast<Slot*>(header_.get() + 1)[(sequence - 1) % spec_.capacity];
}

uint64_t EventRing::Append(const Event& event) {
  const ring_format::Payload payload = ring_format::Encode(event);
  const uint64_t sequence = Load(header_->next_sequence);
  Slot& slot = SlotOf(sequence);
  Store(header_->next_sequence, sequence + 1);
  Store(slot.sequence, 0);
  for (size_t i = 0; i < payload.size(); ++i) Store(slot.payload[i], payload[i]);
  Store(slot.sequence, sequence);
  return sequence;
}

RingBounds EventRing::bounds() const {
  const uint64_t next = Load(header_->next_sequence);
  const uint64_t first =
      std::max({next - std::min(next, spec_.capacity), header_->lost_before, uint64_t{1}});
  return {spec_.capacity, first < next ? std::optional(first) : std::nullopt, next};
}

RingRead EventRing::Read(uint64_t sequence) const {
  if (sequence == 0 || sequence >= Load(header_->next_sequence)) {
    return {ReadState::kNotYetRecorded};
  }
  Slot& slot = SlotOf(sequence);
  if (Load(slot.sequence) == sequence) {
    ring_format::Payload payload;
    for (size_t i = 0; i < payload.size(); ++i) payload[i] = Load(slot.payload[i]);
    if (Load(slot.sequence) == sequence) {
      RingRead read{ReadState::kAvailable, ring_format::Decode(payload)};
      read.event.sequence = sequence;
      read.event.device = spec_.device;
      if (read.event.failure) read.event.failure->device = spec_.device;
      return read;
    }
  }
  const std::optional<uint64_t> first = bounds().first_available;
  return {first && sequence >= *first ? ReadState::kPending : ReadState::kOverwritten};
}

}  // namespace mb
