#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "client/heap/heap.h"

namespace mb::heap {

// One allocation that missed the warm path. The private methods need the heap's lock.
class Heap::Request final : public Demand {
 public:
  Request(Heap& heap, uint64_t bytes, stream::Stream stream, Account* account);

  void* block() const { return block_; }

  absl::StatusOr<Try> Place(bool refused) override;
  absl::StatusOr<Try> Adopt(std::vector<Segment> granted) override;
  bool HasFallback() const override;

 private:
  // An edge of a hole at which chunks would extend free bytes that this request can use.
  struct Site {
    uintptr_t Start(uint64_t size) const { return below ? hole.address : hole.end() - size; }

    Range hole;
    Range free;         // May have no bytes.
    bool below = true;  // Which side of the hole they are on.
  };

  // request.cc: from what the heap has.
  absl::StatusOr<Try> PlaceLocked(Lock& lock, bool refused);
  bool AimAtWarmLane();
  absl::Status Aim();
  absl::Status CheckFault() const;
  std::optional<Try> FromLane();
  bool Regain();
  std::optional<Piece> Search(bool refused);
  bool Rob(Lane& other);
  std::optional<uint64_t> OwnId() const;
  std::optional<Piece> TakeReady();
  std::optional<Piece> TakeFrom(Pool& pool) const;
  std::optional<Piece> TakeAnything();
  bool OrderAfter(Piece& piece, Lock& lock);
  Try From(Piece piece);
  Try Refuse(std::unique_lock<BiasedLock>& guard);
  bool HasRoomAnywhere() const;

  // growth.cc: from new segments, or from chunks that move.
  Growth AskForGrowth(Lock& lock, bool refused);
  Bytes HeldOfKind() const;
  Growth SegmentGrowth();
  Bytes ChunkSize() const;
  Growth ChunkGrowth(bool refused);
  std::vector<Site> Sites(bool refused);
  absl::Status Extend(Lock& lock, std::vector<Segment> chunks, bool refused);
  std::vector<Holding*> ChunksToMove();
  absl::StatusOr<bool> MoveChunks(Lock& lock);

  Heap& heap_;
  const Bytes bytes_;
  const uint64_t size_;
  const Kind kind_;
  stream::Stream stream_;
  Account* const account_;

  Target target_;
  Lane* lane_ = nullptr;
  Account* payer_ = nullptr;
  // The lane's free blocks are not ordered before this allocation's work, so it takes only memory
  // whose fences have passed.
  bool isolated_ = false;
  bool second_look_ = false;  // At an attempt that has been refused and counted.
  bool reused_ = false;       // The piece in hand is one of this capture's own temporaries.
  bool moved_ = false;        // Chunks have moved for it.
  void* block_ = nullptr;
};

}  // namespace mb::heap
