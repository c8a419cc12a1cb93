#pragma once

#include <cuda.h>

#include <optional>
#include <set>
#include <vector>

#include "client/preload/agent/accounting/reservation_tracker.h"
#include "client/preload/agent/memory/fingerprint.h"
#include "client/preload/agent/memory/host_copy.h"
#include "client/preload/interceptor.h"

namespace mb::preload {

// The largest chunk that the agent makes, and the unit in which larger ones are copied.
inline constexpr Bytes kPieceSize = MiB(128);

// What the host knows of up to kPieceSize of a chunk, as of its last spill.
struct Piece {
  HostCopy copy;                           // Empty if the piece was all zeros, or never spilled.
  std::optional<Fingerprint> fingerprint;  // Of what is in `copy`, if that is known.
};

// One piece of physical memory from cuMemCreate, which the program or the agent has made or
// imported. While it is away on the host it has no physical memory, but it keeps its name and its
// addresses.
struct Chunk {
  Bytes size;  // Zero if it is not on one of our devices, or not ours.
  CUmemAllocationProp properties{};
  std::optional<Handle> physical;  // Absent while it is away.
  TrackedBytes tracked;
  bool movable = false;
  bool shared = false;  // Another process or device may use it, so it must stay.

  // The handle by which the program knows it, for as long as the program has references.
  Handle name = 0;
  uint64_t references = 0;
  std::set<CUdeviceptr> mappings;

  std::vector<Piece> pieces;
};

}  // namespace mb::preload
