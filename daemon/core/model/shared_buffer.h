#pragma once

#include <map>
#include <memory>
#include <string>

#include "daemon/core/api/buffer_name.h"
#include "daemon/core/api/shared_messages.h"
#include "daemon/core/model/core_state.h"

// The core's record of a shared buffer, and the rules for its names, its owner and its eviction.
namespace mb::core {

// Whether the daemon can give a sealed buffer's memory to a new user.
enum class BufferAccess {
  kOwn,
  kHandedBack,  // An earlier daemon made it, and this one has its descriptor.
  kMissing,     // An earlier daemon made it, and only those who have it mapped can use it.
};

// A named piece of device memory that several processes map. One client, the filler, claims the
// name, writes the contents and seals the buffer; then others can open it. Until it is sealed it
// has one use, the filler's, and no charge of its own.
struct SharedBuffer {
  SharedUseId key{};  // The id of its first use, which also identifies the buffer.
  std::string name;
  bool named = true;  // False once its name was removed. Those who have it open keep it.
  uint32_t owner = 0;
  std::string owner_name;
  std::string owner_listener;
  Domain* domain = nullptr;  // The domain that is charged for it.
  std::shared_ptr<const Sealed> sealed;
  Bytes metadata_bytes;  // What its metadata counts against the limits.
  std::map<SharedUseId, Client*> uses;
  bool by_descriptor = false;  // It is shared by descriptor, rather than by an IPC handle.
  BufferAccess reach = BufferAccess::kOwn;

  // These two are set while the buffer is kept and nobody has it open.
  uint64_t idle_place = 0;  // In Device::idle_buffers.
  Instant idle_since{};
};

inline BufferName NameOf(const SharedBuffer& buffer) {
  return {NameOwner::Of(buffer.owner_listener, buffer.owner), buffer.name};
}

inline bool IsOwnedBy(const SharedBuffer& buffer, const Peer& peer) {
  return NameOwner::Of(buffer.owner_listener, buffer.owner) == NameOwner::Of(peer);
}

// The name by which a peer of the main socket opens the buffer.
inline std::string NameOnMainSocket(const SharedBuffer& buffer) {
  if (buffer.owner_listener.empty()) return buffer.name;
  return buffer.owner_listener + std::string(kListenerSeparator) + buffer.name;
}

// The nearest domain at or over the buffer's that is no job. Its users may open a public buffer.
inline const Domain& HomeOf(const SharedBuffer& buffer) {
  const Domain* home = buffer.domain;
  while (home->job) home = home->parent;
  return *home;
}

inline bool CanOpen(const SharedBuffer& buffer) {
  return buffer.sealed && buffer.reach != BufferAccess::kMissing;
}

inline Account& AccountOf(const SharedBuffer& buffer) {
  return buffer.domain->per_device[buffer.sealed->device].account;
}

// Whether a sealed buffer's room can be had once nobody has it open.
inline bool IsReclaimable(const SharedBuffer& buffer) {
  return !buffer.named || !buffer.sealed->kept || buffer.sealed->evictable ||
         HomeOf(buffer).settings.kind == DomainKind::kCache;
}

}  // namespace mb::core
