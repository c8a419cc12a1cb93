#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection/connection.h"
#include "client/memory/address_space.h"
#include "client/stream/stream_backend.h"
#include "common/base/bytes.h"
#include "common/os/unique_fd.h"
#include "membroker/v1/broker.pb.h"
#include "proto/convert.h"

namespace mb::memory {

// Maps the segments that the daemon grants on one device into this process: by CUDA IPC handle for
// the ipc backing, and by file descriptor for the vmm backing and the host backend. Thread-safe. No
// call changes the caller's current context.
class Mapper {
 public:
  // Retains the device's primary context.
  static absl::StatusOr<std::unique_ptr<Mapper>> ForCuda(
      std::shared_ptr<connection::Connection> connection, int ordinal, uint32_t daemon_pid);
  static std::unique_ptr<Mapper> ForHost(std::shared_ptr<connection::Connection> connection);

  Mapper(std::shared_ptr<connection::Connection> connection,
         std::shared_ptr<stream::StreamBackend> stream_backend,
         std::unique_ptr<AddressSpace> address_space)
      : connection_(std::move(connection)),
        stream_backend_(std::move(stream_backend)),
        address_space_(std::move(address_space)) {}
  virtual ~Mapper() = default;

  // Maps a segment of either backing at an address of its own. An ipc segment on a GPU is writable
  // whatever `access` says. If the segment has a descriptor, `kept` gets a copy of it.
  virtual absl::StatusOr<std::byte*> Map(const v1::Segment& segment,
                                         Protection protection = Protection::kReadWrite,
                                         UniqueFd* kept = nullptr) = 0;
  // Closing an ipc segment waits for the process's running kernels. Unmapping a vmm segment waits
  // for nothing, so unless the work on it is known to have `finished`, that is an error.
  virtual absl::Status Unmap(std::byte* base, Bytes size, bool finished) = 0;
  // Waits for all of this process's work on the device.
  virtual absl::Status Synchronize() = 0;

  // Imports the vmm segments of a grant, all or none, for address_space() to map.
  absl::StatusOr<std::vector<Chunk>> Import(const v1::Grant& grant);

  const std::shared_ptr<stream::StreamBackend>& stream_backend() const { return stream_backend_; }
  AddressSpace& address_space() const { return *address_space_; }

 protected:
  // Trades one segment's ticket for its descriptor, and returns what `map` makes of that.
  absl::StatusOr<std::byte*> MapTicket(const v1::Segment& segment, UniqueFd* kept,
                                       absl::FunctionRef<absl::StatusOr<std::byte*>(int)> map);

 private:
  const std::shared_ptr<connection::Connection> connection_;
  const std::shared_ptr<stream::StreamBackend> stream_backend_;
  const std::unique_ptr<AddressSpace> address_space_;
};

// Returns `released`. If both the release and the wait before it failed, the message also names the
// wait's error.
absl::Status WithWaitError(const absl::Status& waited, absl::Status released);

}  // namespace mb::memory
