#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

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

// Physical memory from cuMemCreate. It lives as long as any reference to its handle, or any mapping
// of it.
class HandleTable {
 public:
  using Memory = std::shared_ptr<const TrackedBytes>;
  struct Mapping {
    uint64_t address = 0;
    uint64_t size = 0;
    Memory memory;
  };

  // Null Memory stands for memory that this process does not account for, such as an import. The
  // Add methods ignore it, and the others return it for an unknown handle or address.
  void AddReference(uint64_t handle, Memory memory);
  Memory RemoveReference(uint64_t handle);
  Memory OfHandle(uint64_t handle);

  void AddMapping(Mapping mapping);
  std::vector<Mapping> RemoveMappings(uint64_t address, uint64_t size);
  Memory AtAddress(uint64_t address);

 private:
  struct References {
    Memory memory;
    uint64_t count = 0;
  };

  std::mutex mutex_;
  std::unordered_map<uint64_t, References> handles_;
  std::map<uint64_t, Mapping> mappings_;
};

}  // namespace mb::preload
