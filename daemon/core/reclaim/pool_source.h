#pragma once

#include "daemon/core/memory/segment_cache.h"
#include "daemon/core/reclaim/reclaim_source.h"

namespace mb::core {

// Reclaims the idle segments in the daemon's own pools, which costs no client anything.
// The ledger never makes a request wait for those segments: a grant displaces them as it is charged
// (SegmentCache::MakeRoom). So this source acts only when the driver itself is out of memory, and
// then empties all of the device's pools. That includes the segments that clients go on to give
// back, which help only once the driver has them.
class PoolSource final : public ReclaimSource {
 public:
  explicit PoolSource(SegmentCache& segment_cache) : segment_cache_(segment_cache) {}

  bool MayGive(const Shortage& shortage, const LimitShortfall& /*shortfall*/) const override {
    return shortage.driver_is_full;
  }

  Bytes Available(const Shortage& shortage, const LimitShortfall& shortfall) override {
    return shortage.driver_is_full ? shortfall.limit->cached() : Bytes();
  }

  Outcome Request(const Shortage& shortage, const LimitShortfall& /*shortfall*/,
                  LaterAvailable /*later_available*/) override {
    segment_cache_.Empty(shortage.device);
    return Outcome::kTryNext;
  }

  bool Pending(DeviceIndex device, const Account& /*limit*/, bool driver_refused) const override {
    return driver_refused && segment_cache_.Releasing(device);
  }

 private:
  SegmentCache& segment_cache_;
};

}  // namespace mb::core
