#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "client/heap/arena.h"
#include "client/heap/segment_source.h"
#include "client/stream/timeline.h"

namespace mb::heap {

// A segment that the heap holds.
struct Holding {
  Segment segment;
  Kind kind = Kind::kLarge;
  // Bytes that nobody may reuse, but that do not keep the segment from going back.
  uint64_t stranded = 0;
  // No fence covers some of its work, so it must not be unmapped while any kernel runs.
  bool unfenced = false;
  bool leaving = false;   // It goes back when its fences pass, unless it is put to use before.
  bool followed = false;  // A parked payload is waiting for those fences.
  bool tainted = false;   // Some of it is quarantined, so it never goes back.

  uintptr_t base() const { return reinterpret_cast<uintptr_t>(segment.base); }
  uint64_t size() const { return segment.size.count(); }
  Range range() const { return {base(), size()}; }
};

// A fence of one stream. A later one of the same stream covers it.
struct Mark {
  uint64_t stream_id = 0;
  uint64_t order = 0;
  std::shared_ptr<stream::Fence> fence;
};

// The fences behind which some memory may be reused; at most one for each stream.
class Marks {
 public:
  enum class Progress { kFinished, kRunning, kFaulted };

  void Add(const Mark& mark);
  void Add(const Marks& others);

  // Asks the fences without blocking, and forgets those that have passed. The unfinished work of
  // the stream `own` does not count, because that stream's later work follows it anyway.
  Progress Poll(std::optional<uint64_t> own = std::nullopt);
  // Blocks until none is running; Poll tells how they ended.
  void Wait() const;

  const std::vector<Mark>& all() const { return marks_; }

 private:
  std::vector<Mark> marks_;
};

// Free memory outside any arena: a part of one segment, or of chunks that lie back to back.
struct Piece {
  Range range;
  Kind kind = Kind::kLarge;
  uintptr_t segment = 0;  // Its segment's base; zero for chunks.
  Marks marks;
};

// Pieces, merged with their neighbours and ordered by size. This is where the spans that streams
// have split a segment into become one again.
// Threads: one at a time.
class Pool {
 public:
  void Add(Piece piece);

  // Removes the smallest piece of `kind` that holds `size` and that `accept` takes.
  std::optional<Piece> Take(Kind kind, uint64_t size, const std::function<bool(Piece&)>& accept);

  // Removes every piece that `accept` takes.
  std::vector<Piece> TakeIf(const std::function<bool(Piece&)>& accept);

  bool HasRoom(uint64_t size) const;
  // The piece that holds `address`, or null. Only its marks may be changed.
  Piece* At(uintptr_t address);

  // Leaves `piece` its first `size` bytes, and keeps the rest.
  void KeepRest(Piece& piece, uint64_t size);

  // Removes the free bytes of a segment, splitting the pieces that reach beyond it.
  std::vector<Range> TakeAllOf(const Holding& holding);

  // If none of the segment is in use, the fences that it waits for.
  std::optional<Marks> IdleBehind(const Holding& holding);

 private:
  using Pieces = std::map<uintptr_t, Piece>;
  using SizeKey = std::tuple<Kind, uint64_t, uintptr_t>;

  static SizeKey KeyOf(const Piece& piece) {
    return {piece.kind, piece.range.size, piece.range.address};
  }
  Piece Remove(Pieces::iterator at);
  // The first piece that ends above `address`.
  Pieces::iterator From(uintptr_t address);

  Pieces by_address_;
  std::set<SizeKey> by_size_;
};

}  // namespace mb::heap
