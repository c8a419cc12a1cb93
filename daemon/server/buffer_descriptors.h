#pragma once

#include <map>
#include <set>

#include "daemon/core/broker.h"
#include "daemon/server/device_set.h"

namespace mb::server {

// Carries the memory of shared buffers across a restart. It leaves each buffer's descriptor in
// systemd's store, and keeps those that come back from there or from the buffer's users.
// Ownership: borrows its constructor's arguments, and must live for as long as the loop runs.
// Threads: the loop's.
class BufferDescriptors {
 public:
  BufferDescriptors(core::Broker& broker, DeviceSet& devices)
      : broker_(broker), devices_(devices) {}

  // Before Broker::Restore: takes what systemd has stored, and returns whose it is.
  std::set<ChargeId> TakeStored();
  // After it: lets go of those whose buffers were not restored.
  void DropUnclaimed();

  void OnSealed(ChargeId buffer);
  absl::Status HandBack(core::ProcessId process, ChargeId buffer, UniqueFd descriptor);
  // Takes the key of any memory, and gives up its descriptor if it has one. It does not call the
  // core, so it may serve as an effect.
  device::Descriptor OnRelease(ChargeId key);

  // Null unless the buffer is an earlier daemon's.
  device::Descriptor Find(ChargeId buffer) const;

 private:
  core::Broker& broker_;
  DeviceSet& devices_;
  std::map<ChargeId, device::Descriptor> inherited_;
  std::set<ChargeId> stored_;  // In systemd's store, or on their way there.
};

}  // namespace mb::server
