#include "client/preload/agent/accounting/known_shortage.h"

#include "client/preload/agent/base/timing.h"

namespace mb::preload {
namespace {

// Neighbours' slack and the driver's own memory move the ceiling by less than this.
constexpr Bytes kNoise = MiB(128);

}  // namespace

void KnownShortage::OnTimedOut(Bytes size, Bytes ceiling, Instant now) {
  const std::lock_guard lock(mutex_);
  refused_at_ = now;
  ends_ = After(now, lifetime_);
  refused_size_ = size;
  ceiling_ = ceiling;
}

bool KnownShortage::Exists(Instant now) const {
  const std::lock_guard lock(mutex_);
  return now < ends_;
}

bool KnownShortage::Covers(Bytes size, Bytes used, Bytes ceiling, Instant now) {
  const std::lock_guard lock(mutex_);
  if (now >= ends_) return false;
  // A framework's own retry is the same request, whatever a busy neighbour has done meanwhile.
  if (size == refused_size_ && now < refused_at_ + AgentTiming::kRefusalGrace) return true;
  if (ceiling > ceiling_ + kNoise) ends_ = Instant();
  return now < ends_ && used + size > ceiling;
}

}  // namespace mb::preload
