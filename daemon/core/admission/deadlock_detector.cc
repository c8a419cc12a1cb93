#include "daemon/core/admission/deadlock_detector.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "daemon/core/ledger/ledger_overlay.h"
#include "daemon/core/model/domain_rules.h"
#include "daemon/core/model/shared_buffer.h"
#include "daemon/core/model/spill_rules.h"
#include "daemon/core/reclaim/spill_tracker.h"

namespace mb::core {
namespace {

// The clients that one process has in one job count as the first of them.
uint64_t HolderOf(const Client& client) {
  for (const auto& [id, other] : client.process->clients) {
    if (client.domain->job && other->domain == client.domain) return Raw(id);
  }
  return Raw(client.id);
}

// Job and client ids come from one counter, so a higher one is younger.
uint64_t AgeOf(const Waiter& waiter) {
  const Client& client = *waiter.client_device->client;
  return client.domain->job ? Raw(client.domain->id) : Raw(client.id);
}

uint64_t HolderOf(const Waiter& waiter) { return HolderOf(*waiter.client_device->client); }

bool Lacks(const Waiter* waiter) { return waiter->obstacle.reason == FailureReason::kNoRoom; }

// Whether the waiter lacks room under its own job's max, counting what that job has spilled.
bool ExceedsOwnMax(const Waiter& waiter) {
  return Lacks(&waiter) && !waiter.restores &&
         FindDeficitWithSpilled(*waiter.domain, waiter.total).limit == waiter.domain;
}

// Whether its process alone is too large for the limit, so that nobody else's memory would help.
bool HasOutgrown(const Waiter& waiter) {
  if (!Lacks(&waiter) || waiter.restores) return false;
  const Bytes size = SizeOf(*waiter.client_device) + waiter.total;
  return size > waiter.obstacle.limit->max() ||
         FindLastingDeficit(*waiter.domain, size, RootOf(*waiter.domain).budget()).limit != nullptr;
}

// Its other threads have had their time to free something. A framework that empties its cache after
// each refusal, or tries smaller batches, must not wait for that again and again.
bool OutgrowsAgain(const Waiter& waiter) {
  return waiter.client_device->has_outgrown && HasOutgrown(waiter);
}

// Works out which waiters are deadlocked, by letting everybody else finish in a LedgerOverlay.
class DeadlockAnalysis {
 public:
  DeadlockAnalysis(CoreState& state, const SharedBufferTable& buffer_table,
                   const PendingOpens& pending_opens, const std::vector<Waiter*>& waiters,
                   LedgerOverlay::Storage& storage)
      : state_(state), overlay_(storage) {
    for (Waiter* waiter : waiters) {
      // One that waits for an operator's thaw, a resume or a hung driver is no part of a deadlock.
      const FailureReason reason = waiter->obstacle.reason;
      if (reason == FailureReason::kFrozen || reason == FailureReason::kUnhealthy ||
          waiter->suspended)
        continue;
      stuck_.push_back(waiter);
      ++holders_[HolderOf(*waiter)].waiters;
      if (const Domain* job = waiter->client_device->client->domain; job->job) {
        WaitingJob& waiting = jobs_[job];
        waiting.by_device.resize(state.devices.size());
        ++waiting.waiters;
        ++waiting.by_device[waiter->client_device->device];
      }
    }
    FollowPendingOpens(buffer_table, pending_opens);
    for (Device& device : state.devices) {
      for (ClientDeviceState* client_device : device.clients) {
        if (SizeOf(*client_device).zero() || Release(*client_device)) continue;
        if (client_device->account.held().zero()) continue;
        const Client& client = *client_device->client;
        if (const auto holder = holders_.find(LeaderOf(client)); holder != holders_.end()) {
          holder->second.holdings.push_back(client_device);
        }
        if (const auto job = jobs_.find(client.domain); job != jobs_.end()) {
          job->second.holdings.push_back(client_device);
        }
      }
      EndJobs(device.account);
      for (const auto& [id, buffer] : device.buffers) {
        if (IsReclaimable(*buffer) && !buffer->sealed->charged.zero()) open_.push_back(buffer);
      }
    }
    do {
      std::erase_if(open_, [&](const SharedBuffer* buffer) { return Close(*buffer); });
    } while (std::erase_if(stuck_, [&](const Waiter* waiter) { return Proceed(*waiter); }) > 0);
    for (const Waiter* waiter : stuck_) {
      if (!Lacks(waiter) || (waiter->obstacle.hopeless && waiter->obstacle.kept_for == nullptr))
        continue;
      contended_.insert(LimitFor(*waiter));
      for (const Account* level = waiter->domain; level != nullptr; level = level->parent()) {
        uint64_t& holder = lacking_inside_.emplace(level, HolderOf(*waiter)).first->second;
        if (holder != HolderOf(*waiter)) holder = kSeveral;
      }
    }
    if (contended_.empty()) stuck_.clear();
  }

  const std::vector<Waiter*>& stuck() const { return stuck_; }

  // Whether the waiter's holder has memory that somebody lacks: above its min under their limit, or
  // inside a guarantee that they share.
  bool HoldsContended(const Waiter& waiter) const {
    if (ExceedsOwnMax(waiter)) return true;
    const uint64_t holder = HolderOf(waiter);
    const auto is_contended = [&](const ClientDeviceState* holding) {
      return IsContended(*holding->account.parent(), holder);
    };
    const auto job = jobs_.find(waiter.client_device->client->domain);
    if (HasOutgrown(waiter) && !SizeOf(*waiter.client_device).zero() && !waiter.obstacle.hopeless)
      return true;
    if (std::ranges::any_of(holders_.at(holder).holdings, is_contended) ||
        (job != jobs_.end() && std::ranges::any_of(job->second.holdings, [&](const auto* holding) {
           return holding->device != waiter.client_device->device && is_contended(holding);
         }))) {
      return true;
    }
    const auto is_own = [&](const auto& use) { return LeaderOf(*use.second) == holder; };
    return std::any_of(open_.begin(), open_.end(), [&](const SharedBuffer* buffer) {
      return std::any_of(buffer->uses.begin(), buffer->uses.end(), is_own) &&
             IsContended(AccountOf(*buffer), holder);
    });
  }

 private:
  static constexpr uint64_t kSeveral = 0;

  struct WaitingHolder {
    size_t waiters = 0;
    std::vector<ClientDeviceState*> holdings;
  };

  struct WaitingJob {
    size_t waiters = 0;
    std::vector<size_t> by_device;
    std::vector<ClientDeviceState*> holdings;
  };

  // A job's processes on different devices may be in one collective. Those on one device are taken
  // to be workers that do not depend on each other.
  bool Waits(const Client& client, DeviceIndex device) const {
    const auto holder = holders_.find(LeaderOf(client));
    const auto job = jobs_.find(client.domain);
    return (holder != holders_.end() && holder->second.waiters > 0) ||
           (job != jobs_.end() && job->second.waiters > job->second.by_device[device]);
  }

  // Lets the holding go, unless its process waits.
  bool Release(const ClientDeviceState& holding) {
    if (Waits(*holding.client, holding.device)) return false;
    overlay_.FallToFloor(holding.account);
    any_released_ = true;
    return true;
  }

  // What the processes under `limit` that do not wait have, on the device and on the host.
  Bytes ReleasedWithin(const Account& limit, DeviceIndex device) const {
    Bytes sum;
    for (const ClientDeviceState* other : state_.devices[device].clients) {
      if (other->account.IsWithin(limit) && !Waits(*other->client, device)) {
        sum += SizeOf(*other) + other->account.lent();
      }
    }
    return sum;
  }

  // Whether a request within a declared peak would fit once the jobs that do not wait have ended,
  // and their contexts with them. Other requests do not wait for that, since a program may be
  // trying sizes to see what fits, and needs its refusal soon.
  bool FitsWithoutContexts(const Waiter& waiter) const {
    if (!Lacks(&waiter) || !IsWithinDeclaredPeak(*waiter.account, waiter.total)) return false;
    const DeviceIndex index = waiter.client_device->device;
    const Device& device = state_.devices[index];
    const LimitDeficit deficit = overlay_.FindDeficit(*waiter.account, WithSpilled(waiter));
    if (deficit.limit != &device.account) return false;
    std::unordered_set<const Process*> ending;
    for (const ClientDeviceState* other : device.clients) {
      const Client& client = *other->client;
      if (client.domain->job && !Waits(client, index)) ending.insert(client.process);
    }
    return deficit.shortfall <= std::min(device.spec.context * ending.size(),
                                         device.account.budget() - device.account.max());
  }

  // Whether `size` would fit if the others that still wait were spilled.
  bool FitsAfterSpilling(const Waiter& waiter, Bytes size) {
    const ClientDeviceState& requester = *waiter.client_device;
    Bytes host_room = state_.settings.spill.host_budget - kSpillChunk * 2;
    for (const Device& device : state_.devices) {
      for (const ClientDeviceState* other : device.spillers) {
        if (other == &requester || !Waits(*other->client, other->device)) continue;
        host_room -= other->spill.host - other->spill.kept;
      }
    }
    std::vector<std::pair<const Account*, Bytes>> spills;
    for (const ClientDeviceState* other : state_.devices[requester.device].spillers) {
      if (other->client->process == requester.client->process ||
          !MaySpill(state_, *other->client) || !Waits(*other->client, other->device)) {
        continue;
      }
      const Bytes part =
          std::min({other->spill.movable, overlay_.InnerClaims(other->account), host_room});
      host_room -= part;
      overlay_.Lower(*spills.emplace_back(&other->account, part).first, part);
    }
    const bool fits = overlay_.FindDeficit(*waiter.account, size).limit == nullptr;
    for (const auto& [account, part] : spills) overlay_.Raise(*account, part);
    return fits;
  }

  // Drops the guarantees of the jobs below `account` that do not wait.
  void EndJobs(const Account& account) {
    for (const Account* child : account.children()) {
      if (child->guarantee().zero()) continue;
      EndJobs(*child);
      const Domain* domain = child->domain();
      if (!domain->job || domain->burster.waiters > 0 || child->min().zero()) continue;
      overlay_.DropMin(*child);
      any_released_ = true;
    }
  }

  // A holder that waits for a shared buffer goes on only when the buffer's filler does. So its
  // memory counts as that of the filler, which is called its leader here.
  void FollowPendingOpens(const SharedBufferTable& buffer_table,
                          const PendingOpens& pending_opens) {
    std::map<uint64_t, std::vector<uint64_t>> followers;  // By filler.
    for (const auto& [place, wait] : pending_opens.all()) {
      if (const SharedBuffer* buffer = buffer_table.Find(wait.request, PeerOf(*wait.client))) {
        followers[HolderOf(*buffer->uses.begin()->second)].push_back(HolderOf(*wait.client));
      }
    }
    for (const auto& [leader, direct] : followers) {
      if (!holders_.contains(leader)) continue;
      for (std::vector<uint64_t> next = direct; !next.empty();) {
        const uint64_t follower = next.back();
        next.pop_back();
        if (holders_.contains(follower) || !leaders_.emplace(follower, leader).second) continue;
        if (const auto more = followers.find(follower); more != followers.end()) {
          next.insert(next.end(), more->second.begin(), more->second.end());
        }
      }
    }
  }

  uint64_t LeaderOf(const Client& client) const {
    const auto leader = leaders_.find(HolderOf(client));
    return leader == leaders_.end() ? HolderOf(client) : leader->second;
  }

  bool IsContended(Account& domain, uint64_t holder) const {
    for (Account* level = &domain; level != nullptr; level = level->parent()) {
      if (contended_.contains(level)) return true;
      // A job that was spilled down to its min still lives beyond it, and its end frees the min.
      const Bytes spilled = CountsSpilled(*level) ? level->spilled() : Bytes();
      if (overlay_.InnerClaims(*level) + spilled > level->min()) continue;
      const auto inside = lacking_inside_.find(level);
      return inside != lacking_inside_.end() && inside->second != holder;
    }
    return false;
  }

  const Account* LimitFor(const Waiter& waiter) {
    const Obstacle& obstacle = waiter.obstacle;
    const DeviceIndex device = waiter.client_device->device;
    if (ExceedsOwnMax(waiter) && FindDeficitWithSpilled(*waiter.domain, waiter.total).shortfall >
                                     ReleasedWithin(*waiter.domain, device)) {
      return waiter.domain;
    }
    if (const ClientDeviceState* owner = obstacle.kept_for;
        owner != nullptr && Waits(*owner->client, device) &&
        obstacle.shortfall > ReleasedWithin(*obstacle.limit, device)) {
      return obstacle.limit;
    }
    if (waiter.prospect >= SpillProspect::kOnItsTurn || FitsWithoutContexts(waiter)) return nullptr;
    if (!any_released_ && Lacks(&waiter)) return obstacle.limit;
    const Bytes size = WithSpilled(waiter);
    const Account* limit = overlay_.FindDeficit(*waiter.account, size).limit;
    return limit != nullptr && FitsAfterSpilling(waiter, size) ? nullptr : limit;
  }

  // If none of those who have `buffer` open waits, lets them close it. An idle one is evicted.
  bool Close(const SharedBuffer& buffer) {
    for (const auto& [use, client] : buffer.uses) {
      if (Waits(*client, buffer.sealed->device)) return false;
    }
    overlay_.Lower(AccountOf(buffer), buffer.sealed->charged);
    any_released_ = true;
    return true;
  }

  // If `waiter` would be granted, lets it go on. Its holder frees everything once it has no other
  // waiter.
  bool Proceed(const Waiter& waiter) {
    const Obstacle& obstacle = waiter.obstacle;
    if (LimitFor(waiter) != nullptr) return false;
    const bool queued = obstacle.blocker != nullptr && !gone_.contains(obstacle.blocker);
    if (obstacle.held_for_peaks || queued) {
      const Burster* burster = BursterOver(*waiter.account);
      const bool finishes =
          burster == nullptr || overlay_.FindDeficitToFinish(*burster).limit == nullptr;
      if (!finishes || !(obstacle.held_for_peaks || ContinuesBurst(*waiter.account, waiter.total)))
        return false;
    }
    gone_.insert(&waiter);
    any_released_ = true;
    WaitingHolder& holder = holders_.at(HolderOf(waiter));
    const auto release = [this](const ClientDeviceState* holding) { return Release(*holding); };
    --holder.waiters;
    const Domain* domain = waiter.client_device->client->domain;
    if (const auto found = jobs_.find(domain); found != jobs_.end()) {
      WaitingJob& job = found->second;
      --job.waiters;
      if (--job.by_device[waiter.client_device->device] == 0) std::erase_if(job.holdings, release);
      for (size_t device = 0; job.waiters == 0 && device < job.by_device.size(); ++device) {
        overlay_.DropMin(domain->per_device[device].account);
      }
    }
    if (holder.waiters == 0) std::erase_if(holder.holdings, release);
    return true;
  }

  const CoreState& state_;
  LedgerOverlay overlay_;
  bool any_released_ = false;  // Until then, each waiter's obstacle and prospect say it all.
  std::vector<Waiter*> stuck_;
  std::vector<const SharedBuffer*> open_;  // The buffers whose room comes back with their last use.
  std::unordered_set<const Waiter*> gone_;
  std::unordered_map<uint64_t, WaitingHolder> holders_;  // Only the holders that wait for memory.
  std::unordered_map<uint64_t, uint64_t> leaders_;       // By holder; see FollowPendingOpens.
  std::unordered_map<const Domain*, WaitingJob> jobs_;
  std::unordered_set<const Account*> contended_;
  // For each account, the holder below it that lacks memory, or kSeveral.
  std::unordered_map<const Account*, uint64_t> lacking_inside_;
};

}  // namespace

void DeadlockDetector::ScheduleSearch() {
  search_at_ = std::min(search_at_, state_.now + state_.settings.timing.deadlock_check);
}

void DeadlockDetector::OnNewWaiter(const Waiter& waiter) {
  if (OutgrowsAgain(waiter)) search_at_ = state_.now;
}

std::optional<DeadlockDetector::Victim> DeadlockDetector::FindVictim(
    const std::vector<Waiter*>& waiters) {
  search_at_ = kNever;
  if (std::none_of(waiters.begin(), waiters.end(), Lacks)) {
    for (Waiter* waiter : waiters) waiter->deadlocked_since = kNever;
    return std::nullopt;
  }
  const DeadlockAnalysis analysis(state_, buffer_table_, pending_opens_, waiters, overlay_storage_);

  // The stuck waiters are in the order of `waiters`.
  const auto due = [this](const Waiter& waiter) {
    return After(waiter.deadlocked_since,
                 OutgrowsAgain(waiter) ? Duration() : state_.settings.timing.deadlock);
  };
  auto stuck = analysis.stuck().begin();
  for (Waiter* waiter : waiters) {
    const bool deadlocked = stuck != analysis.stuck().end() && *stuck == waiter;
    found_new_ |= deadlocked && waiter->deadlocked_since == kNever;
    waiter->deadlocked_since = deadlocked ? std::min(waiter->deadlocked_since, state_.now) : kNever;
    if (!deadlocked) continue;
    ++stuck;
    if (due(*waiter) > state_.now) search_at_ = std::min(search_at_, due(*waiter));
  }

  const bool host_is_full = std::ranges::any_of(analysis.stuck(), [](const Waiter* each) {
    return each->prospect == SpillProspect::kHostFull;
  });
  std::vector<Waiter*> candidates;
  for (Waiter* waiter : analysis.stuck()) {
    if (due(*waiter) > state_.now) continue;
    if (waiter->obstacle.reason == FailureReason::kQueued &&
        FindDeficit(*waiter->account, waiter->total).limit == nullptr) {
      return Victim{waiter, /*fits=*/true};
    }
    const bool fills_host = host_is_full && !waiter->client_device->account.spilled().zero();
    if (Lacks(waiter) && !waiter->restores && (fills_host || analysis.HoldsContended(*waiter))) {
      candidates.push_back(waiter);
    }
  }
  if (candidates.empty()) return std::nullopt;
  // Refusing one that can be spilled makes no room that spilling it would not.
  const auto can_move = [](const Waiter* each) { return each->movable && !HasOutgrown(*each); };
  if (!host_is_full && !std::ranges::all_of(candidates, can_move)) {
    std::erase_if(candidates, can_move);
  }
  Waiter* const victim = ChooseVictim(candidates);
  // Its working set is of no use to it once it is refused, so those that it keeps out go first.
  for (Waiter* waiter : analysis.stuck()) {
    if (waiter->obstacle.kept_for != victim->client_device || HasOutgrown(*victim) ||
        std::exchange(waiter->overrides, victim->client_device) == victim->client_device) {
      continue;
    }
    found_new_ = true;
    return std::nullopt;
  }
  return Victim{victim, /*fits=*/false};
}

// Chooses a process that could not fit even alone. Else the lowest priority, then one that wants
// more than it has lent, then the one that the driver would have refused first, then the youngest,
// and of that its latest request. A framework answers one refusal by asking again, and a second by
// freeing what it can. If that was not enough, refusing it again would help nobody, so the others
// of its priority have their turn.
Waiter* DeadlockDetector::ChooseVictim(const std::vector<Waiter*>& candidates) {
  Instant oldest = kNever;
  for (const Waiter* waiter : candidates) oldest = std::min(oldest, waiter->arrival);
  std::erase_if(refusals_, [&](const auto& holder) { return holder.second.first < oldest; });

  // Clients of the library do not run without the broker, so among them only age counts.
  const bool any_program = std::ranges::any_of(candidates, [](const Waiter* waiter) {
    return waiter->request.kind == ChargeKind::kReservation;
  });
  const auto rank = [&](const Waiter* waiter) {
    const auto found = refusals_.find(HolderOf(*waiter));
    const int64_t turns = found == refusals_.end() ? 0 : found->second.requests / 2;
    return std::tuple(HasOutgrown(*waiter), -int64_t{waiter->priority}, -turns,
                      waiter->total > waiter->account->lent(),
                      any_program ? kNever - waiter->client_device->client->ran_out : Duration(),
                      AgeOf(*waiter), waiter->arrival);
  };
  return *std::max_element(candidates.begin(), candidates.end(),
                           [&](const Waiter* a, const Waiter* b) { return rank(a) < rank(b); });
}

void DeadlockDetector::OnRefused(const Waiter& victim) {
  victim.client_device->has_outgrown |=
      victim.request.kind == ChargeKind::kReservation && HasOutgrown(victim);
  Refusals& refusals = refusals_.try_emplace(HolderOf(victim), Refusals{state_.now}).first->second;
  if (std::exchange(refusals.last_arrival, victim.arrival) != victim.arrival) ++refusals.requests;
}

}  // namespace mb::core
