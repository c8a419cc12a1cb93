#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "client/preload/agent/broker.h"
#include "client/preload/agent/cache.h"

namespace mb::preload {

// The driver's stream-ordered pools, and the one that it keeps on each device for graphs. Each is
// charged for what the driver says that it has reserved. The driver alone knows by how much a pool
// will grow, so a request is charged the likely amount before, and the rest after.
//
// Threads: any. The lock is held over the driver's calls, but never while a request waits.
class Pools final : public Cache {
 public:
  // `bell` rings when Tend should be called.
  Pools(const Cuda& cuda, Broker& broker, Bell& bell) : cuda_(cuda), broker_(broker), bell_(bell) {}

  // `device` is nothing for a pool that is not on a device.
  void OnCreated(CUmemoryPool handle, std::optional<CUdevice> device);
  CUresult Destroy(DriverCall call, CUmemoryPool handle);

  CUresult Allocate(DriverCall call, const CUdeviceptr* address, Bytes size, CUmemoryPool handle,
                    CUstream stream);
  // Also takes addresses that are not from a pool.
  CUresult Free(DriverCall call, CUdeviceptr address);

  // Graphs are looked at only in a program that has made an allocation node.
  void OnAllocationNode() { graphs_allocate_ = true; }
  CUresult Launch(DriverCall call, CUgraphExec graph, CUstream stream);
  void ForgetGraph(CUgraphExec graph);

  // Trims the device's pools if their idle memory is what keeps `size` more from fitting the limit.
  void MakeRoom(CUdevice device, Bytes size);

  // Ends the charges for what the pools have given back to the device.
  void Refresh();
  // Pools also shrink when the program synchronises. Returns when to call again.
  Instant Tend();

  const char* name() const override { return "the stream-ordered pools"; }
  bool Exists() override { return used_; }
  bool NeedsContext() const override { return false; }
  std::optional<Reading> Read(CUdevice device) override;
  void Empty(CUdevice device) override;

 private:
  struct Pool {
    CUmemoryPool handle = nullptr;  // Null for the pool of graphs.
    CUdevice device = 0;
    Charge charge;
    Bytes live;
    uint64_t activity = 0;
  };
  struct Block {
    // A destroyed pool keeps its memory, and its charge, until its last block is freed.
    std::shared_ptr<Pool> pool;
    Bytes size;
  };

  // These need the lock.
  CUresult Find(CUmemoryPool handle, std::shared_ptr<Pool>& pool);
  std::shared_ptr<Pool> Add(CUmemoryPool handle, CUdevice device);
  // Returns what the pool holds beyond its charge. `read` hears whether that is more than a guess.
  Bytes Settle(Pool& pool, Charge paid, CUresult* read = nullptr);

  bool PayRest(Pool& pool, Bytes unpaid, Bytes request, Instant deadline);
  bool DeviceHasRoom(Bytes size) const;
  void Trim(CUdevice device);

  const Cuda& cuda_;
  Broker& broker_;
  Bell& bell_;
  std::atomic<bool> used_ = false;
  std::atomic<bool> graphs_allocate_ = false;

  std::mutex mutex_;
  // By handle, and by device too for the pools of graphs. Null for a pool that is not charged.
  std::map<std::pair<CUmemoryPool, CUdevice>, std::shared_ptr<Pool>> pools_;
  std::unordered_map<CUdeviceptr, Block> blocks_;
  std::unordered_set<CUgraphExec> uploaded_;
  Instant next_refresh_;
};

}  // namespace mb::preload
