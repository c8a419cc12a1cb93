#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "common/base/backing.h"
#include "daemon/core/api/reports.h"

// A domain's cache of freed segments (allocations of device memory), from which the daemon serves
// later requests without calling the driver.
namespace mb::core {

// A segment that its client has freed, and that the daemon keeps for reuse.
struct IdleSegment {
  ChargeId memory{};
  Bytes size;
  uint32_t uid = 0;  // Only this user may get it again, since it is not zeroed.
  Backing backing = Backing::kIpc;

  bool operator==(const IdleSegment&) const = default;
};

// Keeps freed segments of one domain on one device. It also counts the domain's live segments, for
// reports. The three policies (PoolPolicy) differ only in which segment they pick and which they
// evict.
// Cost: no operation depends on the number of segments, only on the number of distinct sizes.
class Pool {
 public:
  // The pool calls this with each segment that must go back to the driver.
  using Release = absl::FunctionRef<void(const IdleSegment&)>;

  // Evicts whatever the new limits do not allow.
  void SetLimits(const PoolLimits& limits, Release release);

  // Removes and returns an idle segment of `uid` and `backing` with `size` to `most` bytes. With
  // PoolPolicy::kDirect, it gives only one of exactly `size`.
  std::optional<IdleSegment> Take(uint32_t uid, Backing backing, Bytes size, Bytes most);

  // Records that `count` segments with `size` bytes in all must come from the driver. With
  // PoolPolicy::kDirect, it first releases just enough idle ones to stay within `reclaim_at`.
  void Miss(uint64_t count, Bytes size, Release release);

  // Admits a segment, evicting others if need be, or rejects it.
  void Put(const IdleSegment& segment, Release release);

  // Removes the segment that the policy would evict first. The pool must not be empty.
  IdleSegment TakeVictim();

  // A live segment is one that a client has. `requested` is its size before rounding.
  void AddLive(Bytes size, Bytes requested, bool mapped);
  void RemoveLive(Bytes size, Bytes requested, bool mapped);

  // A reuse hold is a client's request that freed segments not be reused yet. While one is open,
  // freed segments are deferred: the caller keeps them out of the pool.
  void BeginHold() { ++report_.reuse_holds; }
  void EndHold() { --report_.reuse_holds; }
  bool on_hold() const { return report_.reuse_holds > 0; }
  void AddDeferred(Bytes size);
  void RemoveDeferred(Bytes size);

  bool empty() const { return by_age_.empty(); }
  const std::list<IdleSegment>& idle() const { return by_age_; }
  const PoolReport& report() const { return report_; }

 private:
  struct Entry {
    uint64_t age;  // Lower is older.
    std::list<IdleSegment>::iterator segment;
  };
  using User = std::pair<uint32_t, Backing>;        // A uid, and the backing that it asks for.
  using Bucket = std::map<User, std::list<Entry>>;  // Oldest first.
  using Buckets = std::map<Bytes, Bucket>;

  bool Fits(uint64_t more_buffers, Bytes more_bytes, bool adds_bucket) const;
  bool AddsBucket(Bytes size) const;
  void Evict(Release release);
  void Insert(const IdleSegment& segment);
  IdleSegment Remove(Buckets::iterator bucket, Bucket::iterator user);
  void Recount();

  std::list<IdleSegment> by_age_;
  Buckets buckets_;
  uint64_t next_age_ = 0;
  PoolReport report_;
};

}  // namespace mb::core
