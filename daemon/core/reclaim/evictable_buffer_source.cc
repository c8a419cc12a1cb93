#include "daemon/core/reclaim/evictable_buffer_source.h"

#include <algorithm>
#include <unordered_map>

namespace mb::core {

Bytes EvictableBufferSource::Available(const Shortage& shortage, const LimitShortfall& shortfall) {
  return MayGive(shortage, shortfall) ? ChooseVictims(shortage, shortfall).room : Bytes();
}

ReclaimSource::Outcome EvictableBufferSource::Request(const Shortage& shortage,
                                                      const LimitShortfall& shortfall,
                                                      LaterAvailable later_available) {
  const Victims victims = ChooseVictims(shortage, shortfall);
  if (victims.buffers.empty()) return Outcome::kTryNext;
  if (victims.room < shortfall.least && victims.room + later_available() < shortfall.least) {
    return Outcome::kTryNext;
  }
  // What clients were asked for may yet spare the buffers. Their answers cause another pass.
  if (!pressure_.promised(*shortfall.limit).zero()) return Outcome::kWait;
  for (SharedBuffer* victim : victims.buffers) buffer_table_.Evict(*victim);
  return Outcome::kMadeRoom;
}

EvictableBufferSource::Victims EvictableBufferSource::ChooseVictims(
    const Shortage& shortage, const LimitShortfall& shortfall) const {
  const Account& limit = *shortfall.limit;
  Victims victims;
  std::unordered_map<const Account*, Bytes> taken;
  for (const auto& [place, buffer] : state_.devices[shortage.device].idle_buffers) {
    if (victims.room >= shortfall.least) break;
    const Account& account = AccountOf(*buffer);
    if (!IsReclaimable(*buffer) || !account.IsWithin(limit)) continue;
    const Bytes size = buffer->sealed->charged;
    Bytes room = size;
    for (const Account* level = &account; level != &limit; level = level->parent()) {
      // A buffer goes whole, so it may take a domain below its guarantee. That is allowed only if
      // the domain has a waiter of its own, which can use the rest.
      const Bytes spare = pressure_.AboveGuarantee(shortage, *level) - taken[level];
      const bool allowed = spare >= size || !shortage.wanted_within(*level).zero();
      room = allowed ? std::min(room, spare) : Bytes();
    }
    if (room.zero()) continue;
    for (const Account* level = &account; level != &limit; level = level->parent()) {
      taken[level] += size;
    }
    victims.buffers.push_back(buffer);
    victims.room += room;
  }
  return victims;
}

}  // namespace mb::core
