#include "daemon/core/reclaim/reclaimer.h"

namespace mb::core {

Reclaimer::Reclaimer(CoreState& state, EventRecorder& recorder, SegmentCache& segment_cache,
                     SharedBufferTable& buffer_table)
    : state_(state),
      pressure_(state, recorder),
      spills_(state, recorder),
      pools_(segment_cache),
      idle_caches_(pressure_),
      evictable_buffers_(state, buffer_table, pressure_),
      callbacks_(state, pressure_),
      idle_processes_(state, spills_, pressure_) {}

bool Reclaimer::Reclaim(const Shortage& shortage) {
  using enum ReclaimSource::Outcome;
  if (shortage.shortfalls.empty()) pressure_.Relieve(shortage.device);
  // At most events there is nothing new to take under most limits, so skip those in a tight loop.
  const auto any_may_give = [&](const LimitShortfall& shortfall) {
    return AnySource(*this,
                     [&](const auto& source) { return source.MayGive(shortage, shortfall); });
  };
  const auto end = shortage.shortfalls.end();
  for (auto next = shortage.shortfalls.begin(); next != end; ++next) {
    while (!any_may_give(*next)) {
      if (++next == end) return false;
    }
    ReclaimSource::Outcome outcome = kTryNext;
    const LimitShortfall rest = AfterSpills(shortage, *next);
    AnySource(*this, [&](auto& source) {
      if (source.MayGive(shortage, rest)) outcome = Request(source, shortage, rest);
      return outcome != kTryNext;
    });
    if (outcome == kMadeRoom) return true;
  }
  return false;
}

LimitShortfall Reclaimer::AfterSpills(const Shortage& shortage, LimitShortfall shortfall) const {
  if (!idle_processes_.MayGive(shortage, shortfall)) return shortfall;
  const Bytes coming = spills_.Coming(shortage.device, *shortfall.limit);
  shortfall.total -= coming;
  shortfall.urgent -= coming;
  if (!shortfall.least.unlimited()) shortfall.least -= coming;
  return shortfall;
}

ReclaimSource::Outcome Reclaimer::Request(ReclaimSource& source, const Shortage& shortage,
                                          const LimitShortfall& shortfall) {
  return source.Request(shortage, shortfall, [&] {
    Bytes available;
    bool is_later = false;
    AnySource(*this, [&](ReclaimSource& other) {
      if (is_later) available += other.Available(shortage, shortfall);
      is_later |= &other == &source;
      return false;
    });
    return available;
  });
}

bool Reclaimer::Pending(DeviceIndex device, const Account& limit, bool driver_refused) const {
  return AnySource(
      *this, [&](const auto& source) { return source.Pending(device, limit, driver_refused); });
}

void Reclaimer::OnWaiter(ClientDeviceState& client_device) {
  AnySource(*this, [&](auto& source) {
    source.OnWaiter(client_device);
    return false;
  });
  pressure_.OnWaiter(client_device);
}

void Reclaimer::OnCharged(ClientDeviceState& client_device) {
  AnySource(*this, [&](auto& source) {
    source.OnCharged(client_device);
    return false;
  });
  pressure_.OnCharged(client_device);
  client_device.spill.granted_at = state_.now;
}

}  // namespace mb::core
