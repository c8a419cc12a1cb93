#include "daemon/core/model/pool.h"

#include <algorithm>
#include <new>

namespace mb::core {

void Pool::SetLimits(const PoolLimits& limits, Release release) {
  report_.limits = limits;
  Recount();
  while (!empty() && !Fits(0, Bytes(), false)) Evict(release);
}

std::optional<IdleSegment> Pool::Take(uint32_t uid, Backing backing, Bytes size, Bytes most) {
  const PoolPolicy policy = report_.limits.policy;
  if (policy == PoolPolicy::kDirect) most = size;
  auto best = buckets_.end();
  Bucket::iterator best_user;
  for (auto bucket = buckets_.lower_bound(size); bucket != buckets_.end() && bucket->first <= most;
       ++bucket) {
    const auto user = bucket->second.find({uid, backing});
    if (user == bucket->second.end()) continue;
    if (best == buckets_.end() || user->second.front().age < best_user->second.front().age) {
      best = bucket;
      best_user = user;
    }
    if (policy != PoolPolicy::kFirstFit) break;
  }
  if (best == buckets_.end()) return std::nullopt;
  ++report_.hits;
  return Remove(best, best_user);
}

void Pool::Miss(uint64_t count, Bytes size, Release release) {
  report_.misses += count;
  if (report_.limits.policy != PoolPolicy::kDirect) return;
  while (!empty() && report_.reserved_bytes + size > report_.limits.reclaim_at) Evict(release);
}

void Pool::Put(const IdleSegment& segment, Release release) {
  const PoolLimits& limits = report_.limits;
  const bool never_fits = limits.max_cached_buffers == 0 ||
                          segment.size > limits.max_cached_bytes ||
                          (limits.policy == PoolPolicy::kBestFit && limits.max_size_buckets == 0);
  if (limits.policy != PoolPolicy::kDirect && never_fits) {
    ++report_.rejected_buffers;
    return release(segment);
  }
  while (!Fits(1, segment.size, AddsBucket(segment.size))) Evict(release);
  try {
    Insert(segment);
  } catch (const std::bad_alloc&) {
    ++report_.metadata_failures;
    release(segment);
  }
}

IdleSegment Pool::TakeVictim() {
  if (report_.limits.policy != PoolPolicy::kBestFit) {
    const IdleSegment& oldest = by_age_.front();
    const auto bucket = buckets_.find(oldest.size);
    return Remove(bucket, bucket->second.find({oldest.uid, oldest.backing}));
  }
  const auto largest = std::prev(buckets_.end());
  return Remove(largest, std::min_element(largest->second.begin(), largest->second.end(),
                                          [](const auto& a, const auto& b) {
                                            return a.second.front().age < b.second.front().age;
                                          }));
}

void Pool::AddLive(Bytes size, Bytes requested, bool mapped) {
  ++report_.allocations;
  report_.in_use_bytes += requested;
  report_.padding_bytes += size - requested;
  if (!mapped) ++report_.unmapped_pages;
  report_.largest_allocation_bytes = std::max(report_.largest_allocation_bytes, requested);
  Recount();
}

void Pool::RemoveLive(Bytes size, Bytes requested, bool mapped) {
  --report_.allocations;
  report_.in_use_bytes -= requested;
  report_.padding_bytes -= size - requested;
  if (!mapped) --report_.unmapped_pages;
  Recount();
}

void Pool::AddDeferred(Bytes size) {
  ++report_.deferred_buffers;
  report_.deferred_bytes += size;
  Recount();
}

void Pool::RemoveDeferred(Bytes size) {
  --report_.deferred_buffers;
  report_.deferred_bytes -= size;
  Recount();
}

bool Pool::Fits(uint64_t more_buffers, Bytes more_bytes, bool adds_bucket) const {
  const PoolLimits& limits = report_.limits;
  return limits.policy == PoolPolicy::kDirect ||
         (report_.cached_buffers + more_buffers <= limits.max_cached_buffers &&
          report_.cached_bytes + more_bytes <= limits.max_cached_bytes &&
          report_.cached_size_buckets + (adds_bucket ? 1 : 0) <= limits.max_size_buckets);
}

bool Pool::AddsBucket(Bytes size) const {
  return report_.limits.policy == PoolPolicy::kBestFit && !buckets_.contains(size);
}

void Pool::Evict(Release release) {
  ++report_.evicted_buffers;
  release(TakeVictim());
}

// Changes nothing if it throws: every node is made before any is linked in.
void Pool::Insert(const IdleSegment& segment) {
  const User user{segment.uid, segment.backing};
  std::list<IdleSegment> node = {segment};
  std::list<Entry> entry = {{next_age_++, node.begin()}};
  if (const auto bucket = buckets_.find(segment.size); bucket != buckets_.end()) {
    std::list<Entry>& entries = bucket->second[user];
    entries.splice(entries.end(), entry);
  } else {
    Bucket fresh;
    fresh.emplace(user, std::move(entry));
    buckets_.emplace(segment.size, std::move(fresh));
  }
  by_age_.splice(by_age_.end(), node);
  report_.cached_bytes += segment.size;
  Recount();
}

IdleSegment Pool::Remove(Buckets::iterator bucket, Bucket::iterator user) {
  const IdleSegment segment = *user->second.front().segment;
  by_age_.erase(user->second.front().segment);
  user->second.pop_front();
  if (user->second.empty()) bucket->second.erase(user);
  if (bucket->second.empty()) buckets_.erase(bucket);
  report_.cached_bytes -= segment.size;
  Recount();
  return segment;
}

// Brings the derived figures and the peaks up to date.
void Pool::Recount() {
  PoolReport& r = report_;
  const Bytes live = r.in_use_bytes + r.padding_bytes;
  r.cached_buffers = by_age_.size();
  r.cached_size_buckets = r.limits.policy == PoolPolicy::kBestFit ? buckets_.size() : 0;
  r.reserved_bytes = live + r.deferred_bytes + r.cached_bytes;
  r.pages = r.allocations + r.deferred_buffers + r.cached_buffers;

  const auto raise = [](auto& peak, auto value) { peak = std::max(peak, value); };
  raise(r.peak_cached_buffers, r.cached_buffers);
  raise(r.peak_cached_bytes, r.cached_bytes);
  raise(r.peak_cached_size_buckets, r.cached_size_buckets);
  raise(r.peak_deferred_buffers, r.deferred_buffers);
  raise(r.peak_deferred_bytes, r.deferred_bytes);
  raise(r.peak_reserved_bytes, r.reserved_bytes);
  raise(r.peak_pages, r.pages);
  raise(r.peak_live_bytes, live);
}

}  // namespace mb::core
