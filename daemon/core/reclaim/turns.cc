#include "daemon/core/reclaim/turns.h"

#include <algorithm>
#include <utility>

#include "daemon/core/model/spill_rules.h"

namespace mb::core {
namespace {

using Seconds = std::chrono::duration<double>;

// Before its first switch, a process's turn goes by what moving all of it would take on PCIe 5.
constexpr double kAssumedBytesPerSecond = 40e9;
constexpr Seconds kLongestAssumedSwitch{1.5};
// A switch that took longer than this speed allows was held up, as by a stopped process. The next
// one will not be, so the delay does not lengthen the turn.
constexpr double kSlowestBytesPerSecond = 4e9;
constexpr Seconds kLongestFixedCost{0.5};

Seconds TimeToMove(Bytes size, double bytes_per_second) {
  return Seconds(static_cast<double>(size.count()) / bytes_per_second);
}

Duration TimesTurnFactor(const CoreState& state, Seconds time) {
  constexpr Seconds kLongest = std::chrono::hours(24 * 365);
  return std::chrono::duration_cast<Duration>(
      std::min(time * state.settings.spill.turn_factor, kLongest));
}

Duration TurnLength(const CoreState& state, const ClientDeviceState& holder) {
  const Turn& turn = holder.turn;
  const Seconds cost =
      turn.switched
          ? std::min(Seconds(turn.switch_time) + TimeToMove(turn.restoring, kAssumedBytesPerSecond),
                     kLongestFixedCost + TimeToMove(turn.size, kSlowestBytesPerSecond))
          : std::min(TimeToMove(SizeOf(holder), kAssumedBytesPerSecond), kLongestAssumedSwitch);
  return std::max(TimesTurnFactor(state, cost), state.settings.timing.patience);
}

Bytes ExpectedAt(const Account& client, Bytes size) {
  return std::clamp(client.declared_peak(), size, size + client.lent());
}

// When the turn that a switch began is over, which is early if the process goes idle.
Instant EndOfOwnTurn(const CoreState& state, const ClientDeviceState& holder,
                     Duration longest_pause) {
  return std::min(EndOfSwitchedTurn(state, holder),
                  After(RestingSince(holder.spill), longest_pause));
}

// A pause that is shorter than its switch ends a turn only if memory moves for another meanwhile.
bool KeepsPlace(const CoreState& state, const ClientDeviceState& holder) {
  const Turn& turn = holder.turn;
  if (state.now < turn.climbs_until) return true;
  if (state.now >= EndOfSwitchedTurn(state, holder)) return false;
  const auto has_moved_in = [&](const ClientDeviceState* other) {
    return other != &holder && other->turn.switched && other->turn.began > holder.spill.idle_since;
  };
  const Duration pause = std::ranges::any_of(state.devices[holder.device].spillers, has_moved_in)
                             ? turn.longest_pause
                             : std::max(turn.longest_pause, turn.switch_time);
  return state.now < EndOfOwnTurn(state, holder, pause);
}

// Another process of the same job on the device, for which `test` holds.
template <typename Test>
const ClientDeviceState* FindSibling(const ClientDeviceState& own, Test test) {
  if (!own.client->domain->job) return nullptr;
  for (const Account* child : own.account.parent()->children()) {
    const ClientDeviceState* other = child->client_device();
    if (other != nullptr && other->client->process != own.client->process && test(*other)) {
      return other;
    }
  }
  return nullptr;
}

// Whether `holder` was still at work when `sibling` was last held up.
bool MayWorkInStep(const CoreState& state, const ClientDeviceState& holder,
                   const ClientDeviceState& sibling) {
  return sibling.turn.held_up_since <=
         After(holder.spill.idle_since, state.settings.timing.patience);
}

// The processes of a job that lost their turns together get the next one together, although some
// may ask for their memory only when the first are back.
Instant PlaceOfJob(const CoreState& state, const ClientDeviceState& client_device) {
  const ClientDeviceState* first = FindSibling(client_device, [&](const ClientDeviceState& other) {
    return state.now < EndOfSwitchedTurn(state, other) && client_device.turn.interrupted &&
           client_device.turn.held_up_since <=
               After(other.turn.place, state.settings.timing.patience);
  });
  return first == nullptr ? kNever : first->turn.place;
}

}  // namespace

Instant OnRequest(const CoreState& state, ClientDeviceState& client_device, Instant arrival) {
  Turn& turn = client_device.turn;
  if (!turn.interrupted) turn.held_up_since = arrival;
  if (turn.paused_at != kNever) {
    // A process that is back before a switch is over was only between two steps of its work.
    const Duration pause = state.now - std::exchange(turn.paused_at, kNever);
    const SpillState& spill = client_device.spill;
    const bool interrupted = spill.ask || pause < turn.switch_time ||
                             state.now < After(spill.answered_at, state.settings.timing.climb);
    turn.longest_pause = interrupted ? 2 * pause : Duration();
  }
  return std::min(KeepsPlace(state, client_device) ? turn.place : PlaceOfJob(state, client_device),
                  arrival);
}

void OnGranted(CoreState& state, ClientDeviceState& client_device, Instant place, Bytes size_before,
               std::optional<Duration> waited) {
  Turn& turn = client_device.turn;
  if (client_device.spill.idle_since != kNever) OnBusy(state, client_device);
  if (std::exchange(turn.place, place) != place) {
    turn.size = turn.size_before = size_before;
    turn.expected = ExpectedAt(client_device.account, size_before);
    turn.switched = false;
  }
  // Taking again what it has freed during its turn must not prolong the turn.
  const Bytes size = SizeOf(client_device);
  if (waited && (!turn.switched || size > turn.size || size == size_before)) {
    if (!std::exchange(turn.switched, true)) turn.switch_time = {};
    turn.switch_time += *waited;
    turn.began = state.now;
  }
  turn.size = std::max(turn.size, size);
  turn.climbs_until = After(state.now, state.settings.timing.patience);
  turn.displaced = false;
  if (client_device.account.spilled().zero()) turn.interrupted = false;
  Instant& switches_until = state.devices[client_device.device].switches_until;
  if (turn.switched) switches_until = std::max(switches_until, turn.climbs_until);
}

void OnRestored(const CoreState& state, ClientDeviceState& client_device, uint64_t duration_ns) {
  Turn& turn = client_device.turn;
  turn.restoring = Bytes();
  if (turn.place == kNever) return;
  // No claim makes its turn longer than the time that has really passed would.
  const Duration possible = state.now - turn.place - turn.switch_time;
  turn.switch_time +=
      Duration(std::min<uint64_t>(duration_ns, std::max(possible, Duration()).count()));
  turn.began = state.now;
  // Now the cost of a switch is known. A rest of well over that was no pause between steps, even if
  // it ended with a spill, as it does for servers that are asked in turn.
  if (turn.longest_pause > std::max(3 * turn.switch_time, state.settings.timing.patience)) {
    turn.longest_pause = {};
  }
}

// A framework answers a refusal by freeing what it can and asking again, which may take a while.
void OnRefused(const CoreState& state, ClientDeviceState& client_device) {
  Turn& turn = client_device.turn;
  if (!turn.switched) return;
  turn.longest_pause = std::max(turn.longest_pause, state.settings.timing.patience);
  client_device.spill.granted_at = state.now;
}

void OnExiting(ClientDeviceState& client_device) {
  Turn& turn = client_device.turn;
  turn.place = kNever;
  turn.switched = false;
  turn.climbs_until = {};
}

void OnFreed(ClientDeviceState& client_device) {
  if (SizeOf(client_device) < client_device.turn.size) client_device.turn.climbs_until = {};
}

// A rest makes up for as much work as a turn would allow after a switch of that length. So short
// pauses do not give a long run a new turn.
void OnBusy(const CoreState& state, ClientDeviceState& client_device) {
  Instant& since = client_device.turn.busy_since;
  const Duration rest = state.now - client_device.spill.idle_since;
  since = std::min(state.now, After(since, TimesTurnFactor(state, rest)));
  // Others may have moved in during the rest, and then have their turns.
  if (client_device.client->waiters.empty() && !KeepsPlace(state, client_device)) {
    client_device.turn.place = kNever;
  }
}

void Displace(const CoreState& state, ClientDeviceState& client_device) {
  Turn& turn = client_device.turn;
  if (!turn.interrupted &&
      (IsBusy(client_device) || AwaitedSibling(state, client_device) != nullptr)) {
    turn.interrupted = true;
    turn.held_up_since = state.now;
  }
  if (!std::exchange(turn.displaced, true) && client_device.client->waiters.empty()) {
    turn.paused_at = client_device.spill.idle_since;
  }
  turn.place = kNever;
  turn.climbs_until = {};
}

const ClientDeviceState* AwaitedSibling(const CoreState& state, const ClientDeviceState& holder) {
  return FindSibling(holder, [&](const ClientDeviceState& sibling) {
    return !sibling.client->waiters.empty() && MayWorkInStep(state, holder, sibling);
  });
}

Bytes ExpectedSize(const ClientDeviceState& client_device) {
  return ExpectedAt(client_device.account, SizeOf(client_device));
}

bool IsSwitchingIn(const CoreState& state, const Turn& turn) {
  return turn.switched && state.now < turn.climbs_until;
}

bool IsGrowing(const CoreState& state, const Turn& turn) {
  return IsSwitchingIn(state, turn) && (turn.size - turn.expected) * 8 > turn.size;
}

Bytes NextStepOf(const Turn& turn) {
  return std::min(GiB(2), Bytes((turn.size - turn.expected).count() / 2));
}

bool MayMeetKeptRoom(const CoreState& state, const ClientDeviceState& requester) {
  return state.now < state.devices[requester.device].switches_until ||
         !requester.account.spilled().zero();
}

KeptRoom RoomKeptBy(const CoreState& state, const ClientDeviceState& holder,
                    const ClientDeviceState& requester, Rank rank) {
  const Turn& turn = holder.turn;
  if (!turn.switched || &holder == &requester ||
      !Rank{PriorityOf(holder), turn.place}.Precedes(rank)) {
    return {};
  }
  const Bytes coming =
      holder.account.spilled() + (IsGrowing(state, turn) ? NextStepOf(turn) : Bytes());
  // Whoever moved into what it frees between two steps would have to move out again at once.
  const Instant turn_ends = EndOfOwnTurn(state, holder, turn.longest_pause);
  const Bytes freed = turn.size - holder.account.held();
  const bool keeps = turn_ends > state.now && !requester.account.spilled().zero() && !freed.zero();
  const KeptRoom kept = keeps ? KeptRoom{freed, turn_ends} : KeptRoom{};
  if (!IsSwitchingIn(state, turn) || coming.zero()) return kept;
  return {std::max(coming, kept.size), std::min(turn.climbs_until, kept.until), true};
}

bool IsWorthRestoring(const CoreState& state, Bytes size, Instant until) {
  return After(state.now, TimesTurnFactor(state, TimeToMove(size, kAssumedBytesPerSecond))) <=
         until;
}

Instant TurnEnd(const CoreState& state, const ClientDeviceState& holder, Rank rank,
                Instant arrival) {
  const Turn& turn = holder.turn;
  if (PriorityOf(holder) > rank.priority) return kNever;
  // One that got its memory by passing the request has no turn against it.
  const bool passed = turn.place != kNever && turn.place > rank.place;
  if (PriorityOf(holder) < rank.priority || passed || turn.displaced) return {};
  const Instant began = std::max(turn.began, std::min(turn.busy_since, arrival));
  return After(began, TurnLength(state, holder));
}

Instant EndOfSwitchedTurn(const CoreState& state, const ClientDeviceState& holder) {
  const Turn& turn = holder.turn;
  if (!turn.switched || turn.place == kNever) return {};
  return After(turn.began, TurnLength(state, holder));
}

// A process that has just got memory is about to use it, whatever it said before.
Instant IdleFrom(const CoreState& state, const SpillState& spill) {
  return std::max(spill.idle_since, After(spill.granted_at, state.settings.timing.spill_retry));
}

Instant IdleOrOverFrom(const CoreState& state, const ClientDeviceState& holder, Rank rank,
                       Instant arrival) {
  const Turn& turn = holder.turn;
  const Instant rested = std::max({IdleFrom(state, holder.spill),
                                   After(RestingSince(holder.spill), turn.longest_pause),
                                   IsGrowing(state, turn) ? turn.climbs_until : Instant()});
  return std::min(TurnEnd(state, holder, rank, arrival), rested);
}

Instant EndOfSharedTurn(const CoreState& state, const ClientDeviceState& holder, Rank rank,
                        Instant arrival) {
  Instant end{};
  FindSibling(holder, [&](const ClientDeviceState& sibling) {
    if (MayWorkInStep(state, holder, sibling)) {
      end = std::max(end, std::min(EndOfSwitchedTurn(state, sibling),
                                   IdleOrOverFrom(state, sibling, rank, arrival)));
    }
    return false;
  });
  return end;
}

}  // namespace mb::core
