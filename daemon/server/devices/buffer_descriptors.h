#pragma once

#include <map>
#include <set>

#include "daemon/core/broker.h"
#include "daemon/server/devices/device_set.h"

namespace mb::server {

// Keeps the memory of shared buffers reachable across a restart of the daemon. It leaves each
// buffer's descriptor in systemd's descriptor store. After a restart it holds the descriptors that
// come back, from that store or from the buffers' users.
// Ownership: borrows its constructor's arguments, and must live for as long as the loop runs.
// Threads: only the event loop's.
class BufferDescriptors {
 public:
  BufferDescriptors(core::Broker& broker, DeviceSet& devices)
      : broker_(broker), devices_(devices) {}

  // Call it before core::Broker::Restore(). Takes the descriptors that systemd has stored, and
  // returns their buffers' ids.
  std::set<ChargeId> TakeStored();
  // Call it after the restore. Closes the descriptors of buffers that were not restored.
  void DropUnclaimed();

  // Puts a newly sealed buffer's descriptor into systemd's store.
  void OnSealed(ChargeId buffer);
  // Takes the descriptor that `process` sends for a buffer of an earlier daemon.
  absl::Status HandBack(core::ProcessId process, ChargeId buffer, UniqueFd descriptor);
  // Call it when any segment is released. Removes its descriptor from systemd's store, and returns
  // the inherited one, if any, for the caller to close. It does not call the core, so core::Effects
  // may call it.
  device::Descriptor OnRelease(ChargeId key);

  // The buffer's descriptor, if it was inherited from an earlier daemon; otherwise null.
  device::Descriptor Find(ChargeId buffer) const;

 private:
  core::Broker& broker_;
  DeviceSet& devices_;
  std::map<ChargeId, device::Descriptor> inherited_;
  std::set<ChargeId> stored_;  // In systemd's store, or on their way there.
};

}  // namespace mb::server
