// Ring files, as a reader meets them and as a daemon takes them over when it starts.

#include <algorithm>
#include <filesystem>

#include "common/events/event_ring.h"
#include "tests/fuzz/target.h"
#include "tests/support/temp_dir.h"

namespace mb::fuzz {
namespace {

void ReadAll(const EventRing& ring) {
  const RingBounds bounds = ring.bounds();
  const uint64_t first = bounds.first_available.value_or(bounds.next_sequence);
  Require(first >= 1 && bounds.next_sequence - first <= bounds.capacity, "the bounds fit the ring");
  for (uint64_t sequence = first; sequence < bounds.next_sequence; ++sequence) {
    const RingRead read = ring.Read(sequence);
    if (read.state == ReadState::kPending) continue;
    Require(read.state == ReadState::kAvailable && read.event.sequence == sequence,
            "a record within the bounds is available or pending");
    const ring_format::Payload payload = ring_format::Encode(read.event);
    Require(ring_format::Encode(ring_format::Decode(payload)) == payload,
            "a record reads as it was written");
  }
  Require(ring.Read(bounds.next_sequence).state == ReadState::kNotYetRecorded,
          "the next sequence has no record");
}

void TakeOver(std::string_view bytes, RingSpec spec, uint64_t next_sequence) {
  static const test::TempDir folder;
  const std::string path = folder.Write("fuzzed.ring", std::string(bytes));
  spec.capacity = 1 + bytes.size() % 7;
  absl::StatusOr<EventRing> ring = EventRing::Create(path, spec);
  RequireOk(ring.status());
  const uint64_t sequence = ring->Append({});
  Require(sequence == next_sequence, "the sequences go on");
  Require(ring->Read(sequence).state == ReadState::kAvailable, "a new record can be read");
  ReadAll(*ring);
  std::filesystem::remove(path);
}

}  // namespace

void Try(std::string_view input) {
  const MemoryFile file(input);
  const absl::StatusOr<EventRing> ring = EventRing::Open(file.path());
  if (!ring.ok()) return RequireClear(ring.status());
  ReadAll(*ring);
  TakeOver(input, ring->spec(), ring->bounds().next_sequence);
}

}  // namespace mb::fuzz
