#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/memory/segment_cache.h"
#include "daemon/core/model/event_recorder.h"
#include "daemon/core/model/shared_buffer.h"

// The table of shared buffers, which are named pieces of device memory that several processes map,
// and the check of who may open one.
namespace mb::core {

// Whether `peer` may open the buffer and see it listed: as its owner, as an operator or, if it is
// public, as a user of its home domain (see HomeOf).
absl::Status CheckMayOpen(const CoreState& state, const SharedBuffer& buffer, const Peer& peer);

// Owns all shared buffers. It finds them by name, charges their domains for them, and frees each
// when nothing keeps it any more.
// Invariant: a buffer has a use, or else it is kept, has its name and can be opened. Its memory
// never enters a pool, since other users have seen it.
class SharedBufferTable {
 public:
  SharedBufferTable(CoreState& state, EventRecorder& recorder, SegmentCache& segment_cache)
      : state_(state), recorder_(recorder), segment_cache_(segment_cache) {}

  SharedBuffer* Find(const BufferName& name) const;
  // The buffer that `peer` asks for. Null if there is none, or if it is another's private one, so
  // that nobody can probe the names of others. A mode that creates finds only the peer's own.
  SharedBuffer* Find(const OpenRequest& request, const Peer& peer) const;
  const std::map<SharedUseId, SharedBuffer>& all() const { return buffers_; }
  Bytes metadata_bytes() const { return metadata_bytes_; }
  // Rises whenever a use begins or ends, or a name is removed.
  uint64_t version() const { return version_; }

  // Makes an unsealed buffer for `filler`, among whose names `name` must be free. The buffer's
  // `key` is the id of the filler's use.
  SharedBuffer& Claim(const std::string& name, Client& filler);
  // Seals the buffer and charges its domain. The caller has taken the segment from the filler, so
  // the room is there.
  void Seal(SharedBuffer& buffer, std::shared_ptr<const Sealed> sealed);
  SharedUseId AddUse(SharedBuffer& buffer, Client& client);
  // These two may destroy the buffer.
  void EndUse(SharedBuffer& buffer, SharedUseId use);
  void RemoveName(SharedBuffer& buffer);

  // Adds a buffer of an earlier daemon, as yet without a seal or uses. Call KeepOrDestroy() once it
  // has them.
  SharedBuffer& Restore(const BufferRecord& record, Domain& domain);
  // Destroys a buffer that has no use, unless it is kept. A kept one becomes idle.
  void KeepOrDestroy(SharedBuffer& buffer);
  // Whether the peer's own last buffer of this name ended because its memory was lost in a restart.
  bool WasLost(const OpenRequest& request, const Peer& peer) const;

  // Charges the buffers of a job that is ending to its parent, whose claim cannot rise by that.
  void MoveToParent(Domain& job);

  // Removes an idle buffer to make room, and records that.
  void Evict(SharedBuffer& buffer);

  // An event about a sealed buffer, for the caller to complete.
  Event MakeEvent(EventKind kind, const SharedBuffer& buffer) const;

 private:
  void Destroy(SharedBuffer& buffer);

  CoreState& state_;
  EventRecorder& recorder_;
  SegmentCache& segment_cache_;
  std::map<SharedUseId, SharedBuffer> buffers_;
  std::map<BufferName, SharedBuffer*> names_;
  std::set<BufferName> lost_names_;  // No more than the buffers and claims that were restored.
  Bytes metadata_bytes_;
  uint64_t last_idle_place_ = 0;
  uint64_t version_ = 0;
};

}  // namespace mb::core
