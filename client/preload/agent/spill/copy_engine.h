#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "client/preload/agent/memory/virtual_memory.h"
#include "client/preload/agent/spill/contexts.h"
#include "client/preload/agent/spill/fingerprinter.h"

namespace mb::preload {

// Moves chunks to the host and back. A chunk gives up its physical memory only once all of it is
// safely on the host, and counts as back only once all of it has arrived, so no error loses data.
// A host copy is kept after a restore, and a piece that still equals its copy is not copied again.
// Threads: any that holds the VirtualMemory's lock. Spill and Restore need a closed launch gate and
// a device that has finished the program's work.
class CopyEngine {
 public:
  enum class Shortfall { kNone, kHostBudget, kHostFull, kFailed };

  struct SpillPlan {
    std::vector<Chunk*> chunks;
    Bytes host_allowance;  // For new copies.
    // These are called one at a time, from any thread. Each of the engine's threads begins with
    // `on_thread`. `on_away` gets each chunk that has left, and the host memory that it has added.
    std::function<void()> on_thread;
    std::function<void(Chunk& chunk, Bytes new_host)> on_away;
    const std::atomic<bool>* stop = nullptr;  // Ends the spill between two chunks.
  };

  CopyEngine(const DriverApi& cuda, VirtualMemory& memory, const Contexts& contexts)
      : cuda_(cuda), memory_(memory), contexts_(contexts), fingerprinter_(cuda) {}

  // Makes the engine's stream, which may be too late once the device is full.
  CUresult Prepare();
  void OnContextEnded(CUcontext context);

  // Returns why some of the chunks have stayed.
  Shortfall Spill(const SpillPlan& plan);
  // Brings back the first of `chunks`, or all of them unless it returns an error.
  CUresult Restore(const std::vector<Chunk*>& chunks);

  // Destroys a copy that is no longer needed. No graph capture may be under way.
  void Discard(HostCopy copy);

 private:
  class View;
  class SpillRun;

  const DriverApi& cuda_;
  VirtualMemory& memory_;
  const Contexts& contexts_;
  Fingerprinter fingerprinter_;
  CUcontext context_ = nullptr;
  uint64_t context_number_ = 0;  // Differs for each context that the engine has used.
  CUstream stream_ = nullptr;
};

}  // namespace mb::preload
