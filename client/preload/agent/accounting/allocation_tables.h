#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "client/preload/agent/accounting/reservation_tracker.h"

// The program's live allocations, each with its TrackedBytes, so that the agent knows how much a
// free gives back.
//
// The driver may reuse an address or a handle for another thread as soon as it is freed. So the
// caller removes a record before it calls the driver, and puts the record back if the call fails.
// The bytes stop counting as used when the caller drops the record.
// Threads: any.
namespace mb::preload {

// Allocations that end with their context. A block's `name` is its address, or its array's handle.
class BlockTable {
 public:
  struct Block {
    const void* context = nullptr;
    TrackedBytes tracked;
  };

  void Add(uint64_t name, Block block);
  std::optional<Block> Remove(uint64_t name);
  // Drops the blocks of a context that has ended.
  void DropAllOf(const void* context);

 private:
  std::mutex mutex_;
  std::unordered_map<uint64_t, Block> blocks_;
};

}  // namespace mb::preload
