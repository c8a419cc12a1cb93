#pragma once

#include <array>
#include <cstdint>

#include "common/events/event.h"

// The layout of a ring file: a Header, then `capacity` Slots, in the machine's byte order.
// Sequence n lives in slot (n - 1) % capacity. New fields take words that their kind of record
// leaves unused, and a reader ignores words that it does not know; any other change needs a new
// version.
namespace mb::ring_format {

inline constexpr std::array<char, 8> kMagic = {'M', 'B', 'R', 'K', 'R', 'I', 'N', 'G'};
inline constexpr uint32_t kVersion = 1;

struct Header {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t slot_size;
  uint64_t capacity;
  RingKind kind;
  DeviceIndex device;
  std::array<char, 64> uuid;  // Padded with zeros.
  uint64_t lost_before;       // A smaller, earlier ring had overwritten the sequences below this.
  std::array<uint64_t, 3> spare;
  uint64_t next_sequence;  // Raised before the record is written.
  std::array<uint64_t, 15> padding;
};

// Word 0 has a bit for each of words 1 to 31, set if that field is present. The domain's name
// fills the rest, padded with zeros.
inline constexpr size_t kFieldWords = 32;
using Payload = std::array<uint64_t, kFieldWords + kMaxDomainName / sizeof(uint64_t)>;

struct Slot {
  uint64_t sequence;  // Zero while the payload is being written.
  Payload payload;
};

static_assert(sizeof(Header) == 256 && sizeof(Slot) == 392);

// Convert between an Event and a slot's payload. They leave out `sequence`, which the slot holds,
// and `device`, which the header holds.
Payload Encode(const Event& event);
Event Decode(const Payload& payload);

}  // namespace mb::ring_format
