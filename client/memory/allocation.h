#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "client/memory/client.h"

namespace mb::memory {

// The memory behind a Buffer: one segment from the daemon, mapped into this process. A lazy
// allocation has only an id, and gets its memory in Resolve.
// Ownership: Release ends it. Destroyed without that, it stays charged until the process dies.
// Threads: any.
class Allocation {
 public:
  struct Info {
    heap::Segment segment;  // Only its id is set while it is lazy.
    Bytes size;             // As asked for.
    DeviceIndex device = 0;
    std::string ipc_handle;
    Mapper* mapper = nullptr;  // Set once it is mapped.
  };

  static absl::StatusOr<std::shared_ptr<Allocation>> Create(std::shared_ptr<Client> client,
                                                            DeviceIndex device, Bytes size,
                                                            Duration wait, bool lazy);
  Allocation(std::shared_ptr<Client> client, DeviceIndex device, Bytes size)
      : client_(std::move(client)), info_{.size = size, .device = device} {}
  // Wraps memory that is mapped already, such as a shared buffer's. Release then calls `release`.
  using Releaser = std::function<absl::Status(bool finished)>;
  Allocation(std::shared_ptr<Client> client, Info info, Releaser release)
      : client_(std::move(client)), release_(std::move(release)), info_(std::move(info)) {}

  // Gets and maps the memory of a lazy segment, once. Other threads wait for the one that does.
  absl::StatusOr<std::byte*> Resolve(Duration wait);

  // Unmaps and frees the segment. Waits for the device first, unless the caller knows that the work
  // on the segment has `finished`.
  absl::Status Release(bool finished);

  Info info() const;
  const std::shared_ptr<Client>& client() const { return client_; }

 private:
  // Asks for a new segment, or for the memory of the lazy one that it has.
  absl::Status Acquire(Duration wait, bool lazy);

  const std::shared_ptr<Client> client_;
  const Releaser release_;
  mutable std::mutex mutex_;
  std::condition_variable resolved_;
  std::thread::id resolver_;
  Info info_;
};

}  // namespace mb::memory
