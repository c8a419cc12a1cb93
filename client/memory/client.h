#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection/client_attachment.h"
#include "client/heap/segment_source.h"
#include "client/memory/devices.h"
#include "client/memory/notice_handler.h"

namespace mb::memory {

// The state behind a membroker_client handle: its attachment to the daemon, the daemon's devices,
// and the handler of the daemon's notices. Buffers and heaps give their segments back through it.
// Ownership: shared by the public handle and everything made from it; the last one detaches.
// Threads: any.
class Client {
 public:
  // `devices` are the public API's arguments, which become the request's UUIDs.
  static absl::StatusOr<std::shared_ptr<Client>> Connect(const std::string& socket,
                                                         v1::AttachRequest request,
                                                         const std::vector<int>& devices);
  // Another client on this one's connection.
  absl::StatusOr<std::shared_ptr<Client>> Attach(v1::AttachRequest request,
                                                 const std::vector<int>& devices) const;

  Client(std::shared_ptr<connection::ClientAttachment> attachment, std::shared_ptr<Devices> devices,
         bool owns_connection);

  const std::shared_ptr<connection::ClientAttachment>& attachment() const { return attachment_; }
  Devices& devices() const { return *devices_; }
  const std::shared_ptr<Devices>& shared_devices() const { return devices_; }
  NoticeHandler& notice_handler() const { return *notice_handler_; }
  IdleMemory& idle_memory() const { return notice_handler_->idle_memory(); }

  // The client's queue of frees that wait for GPU work to finish. The first call also offers the
  // client's idle memory to the daemon, but never waits for the daemon.
  stream::ParkedQueue Parked() const;
  // Starts the threads that the first parked free would, so that it is as quick as later ones. A
  // job that shares a connection goes without, to stay cheap.
  void PrepareToPark() const;

  // Unmaps and frees segments; one without a base was never mapped. Unless their work has
  // `finished`, they bypass the daemon's pool. One that cannot be unmapped stays charged.
  absl::Status Release(DeviceIndex device, const std::vector<heap::Segment>& segments,
                       bool finished) const;
  // Drops and frees chunks that are not mapped. One that cannot be dropped stays charged.
  absl::Status ReleaseChunks(DeviceIndex device, std::span<const Chunk> chunks) const;

 private:
  // Frees what `let_go` could take out of this process, and counts the rest as leaked.
  template <typename Pieces, typename LetGo>
  absl::Status Free(DeviceIndex device, const Pieces& pieces, bool finished, LetGo let_go) const;

  const std::shared_ptr<Devices> devices_;
  const std::shared_ptr<connection::ClientAttachment> attachment_;
  const std::shared_ptr<NoticeHandler> notice_handler_;
  const bool owns_connection_;
};

}  // namespace mb::memory
