#pragma once

#include <array>
#include <map>

#include "client/preload/agent/memory/mapped_allocations.h"
#include "common/os/unique_fd.h"

namespace mb::preload {

// CUDA's IPC calls for mapped allocations, which the driver refuses. A handle names an abstract
// socket of the exporting process, and has a secret. For that secret, a thread of the exporter
// sends the descriptors of the allocation's chunks. So like the driver's, a handle works for any
// process that is given it, for as long as the exporter lives, and whatever happens to the daemon.
// Threads: any, without the VirtualMemory's lock. Ownership: never destroyed.
class IpcExchange {
 public:
  IpcExchange(const DriverApi& cuda, VirtualMemory& memory, MappedAllocations& allocations)
      : cuda_(cuda), memory_(memory), allocations_(allocations) {}

  static bool IsOurs(const CUipcMemHandle& handle);

  // `address` lies in a mapped allocation, which is on the device. It stays there from now on.
  CUresult Export(CUdeviceptr address, CUipcMemHandle& handle);
  // Opening a handle again gives the same address, and needs another close.
  CUresult Open(const CUipcMemHandle& handle, CUdeviceptr& address);
  // Returns whether that was the last use of an address from Open, which the caller must now
  // remove.
  bool Close(CUdeviceptr address);

 private:
  using Random = std::array<char, 16>;
  struct HandleContents;
  // An allocation may end at any time, and its address be used again.
  struct Link {
    CUdeviceptr address = 0;
    uint64_t id = 0;
    uint64_t opens = 0;
  };

  // These need the lock.
  const MappedAllocations::Allocation* Find(const Link& link);
  bool StartServer();

  void SendChunks(int socket);

  const DriverApi& cuda_;
  VirtualMemory& memory_;
  MappedAllocations& allocations_;
  // The VirtualMemory's lock guards these.
  UniqueFd listener_;
  Random socket_name_{};
  std::map<Random, Link> exports_;  // By secret.
  std::map<CUdeviceptr, Random> secrets_;
  std::map<Random, Link> imports_;  // By secret.
};

}  // namespace mb::preload
