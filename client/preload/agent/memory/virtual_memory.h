#pragma once

#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "client/preload/agent/base/driver_api.h"
#include "client/preload/agent/memory/chunk.h"

namespace mb::preload {

// The process's chunks, the program's handles for them, and where they are mapped. A chunk lives
// for as long as it has a reference or a mapping, and holds one reference to its physical memory.
//
// A handle is logical: it starts as the driver's own value, and stays valid when the chunk gets
// other physical memory. So each driver call that takes a handle must come through here. Threads:
// any that holds Lock(). A move holds that throughout, but nobody waits for the daemon with it.
class VirtualMemory {
 public:
  struct Mapping {
    Chunk* chunk = nullptr;
    size_t size = 0;
    size_t offset = 0;
    std::vector<CUmemAccessDesc> access;
  };

  explicit VirtualMemory(const DriverApi& cuda) : cuda_(cuda) {}

  std::unique_lock<std::mutex> Lock() { return std::unique_lock(mutex_); }

  // Takes over the reference to `chunk.physical`. The caller must give it a reference or a mapping.
  Chunk& Add(Chunk chunk);
  // Returns the program's handle for the chunk, with one more reference.
  Handle AddReference(Chunk& chunk);
  // Records a mapping that the driver has made.
  void AddMapping(CUdeviceptr address, Mapping mapping);

  // Null for a handle or an address that is unknown here.
  Chunk* Named(Handle name) const;
  const Mapping* MappingAt(CUdeviceptr address) const;
  // Calls `visit` for each mapping that overlaps the range.
  void ForEachMapping(CUdeviceptr address, size_t size, const std::function<void(Mapping&)>& visit);

  // These do what the driver's calls do, also for a chunk that is away.
  CUresult Release(Chunk& chunk);
  CUresult Unmap(CUdeviceptr address, size_t size);

  // Takes the physical memory from a chunk, and keeps all else. After an error it is as before.
  CUresult MakeAway(Chunk& chunk);
  // The same for a chunk whose physical memory does not have its data. It is away whatever fails.
  void ForceAway(Chunk& chunk);
  // Gives a chunk that is away new physical memory at its addresses. After an error it is as
  // before.
  CUresult MakeResident(Chunk& chunk);

  std::list<Chunk>& chunks() { return chunks_; }
  const Mapping& mapping(CUdeviceptr address) const { return mappings_.at(address); }
  // The host copies of chunks that have ended, which someone must unregister and destroy.
  std::vector<HostCopy>& unused_copies() { return unused_copies_; }

 private:
  CUresult MapAgain(CUdeviceptr address, Handle physical) const;
  CUresult EndIfUnused(Chunk& chunk);

  const DriverApi& cuda_;
  std::mutex mutex_;
  std::list<Chunk> chunks_;
  std::unordered_map<const Chunk*, std::list<Chunk>::iterator> places_;
  std::unordered_map<Handle, Chunk*> names_;
  std::map<CUdeviceptr, Mapping> mappings_;
  std::vector<HostCopy> unused_copies_;
  std::vector<TrackedBytes> stranded_;  // Of physical memory that the driver failed to release.
  Handle last_made_up_name_ = 0;
};

}  // namespace mb::preload
