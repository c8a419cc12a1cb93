#include "client/preload/agent/spill/spiller.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "client/preload/agent/base/interrupt_watch.h"
#include "client/preload/agent/base/log.h"
#include "client/preload/agent/base/now.h"
#include "client/preload/agent/base/timing.h"
#include "client/preload/agent/spill/host_room.h"
#include "client/preload/agent/spill/unmovable_process.h"
#include "common/base/status_macros.h"

namespace mb::preload {
namespace {

constexpr Duration kWatchInterval = std::chrono::milliseconds(25);
// How long an event takes at most on an idle device. The memory's lock is held meanwhile.
constexpr Duration kEventPatience = std::chrono::milliseconds(5);
constexpr Duration kDrainPoll = std::chrono::microseconds(100);

bool CanLeave(const Chunk& chunk) { return chunk.movable && !chunk.shared && chunk.physical; }

Bytes HostBytesOf(const Chunk& chunk) {
  Bytes bytes;
  for (const Piece& piece : chunk.pieces) bytes += piece.copy.size();
  return bytes;
}

}  // namespace

Spiller::Spiller(Parts parts)
    : parts_(std::move(parts)),
      gate_(*parts_.shim.gate),
      why_never_movable_(parts_.daemon.MaySpill()
                             ? WhyNeverMovable(parts_.cuda, parts_.daemon.device_count())
                             : ""),
      enabled_(parts_.daemon.MaySpill() && why_never_movable_.empty()),
      contexts_(parts_.cuda),
      capture_drain_(parts_.cuda, [this] { parts_.shim.change_exemption(1); }),
      engine_(parts_.cuda, parts_.memory, contexts_),
      reporter_(parts_.daemon, wake_) {}

absl::Status Spiller::Start() {
  if (enabled_) {
    CheckMovable();
    checked_at_ = Now();
  } else {
    reporter_.SetWhyUnmovable(why_never_movable_);
  }
  MB_RETURN_IF_ERROR(
      StartWorker("membroker-spill", wake_, parts_.running, [this] { return Watch(); }));
  parts_.daemon.HandleSpillsWith(enabled_, [this](const v1::Notice& notice) {
    if (notice.has_spill()) {
      strand_.Post([this, spill = notice.spill()] { OnSpillNotice(spill); });
      return;
    }
    drop_kept_ = drop_kept_ || notice.has_drop_kept_copies();
    reporter_.SendAgain();
    for (CUdevice device = 0; device < parts_.daemon.device_count(); ++device) {
      parts_.daemon.tracker(device).DeclareAgain();
    }
  });
  return absl::OkStatus();
}

void Spiller::OnActivity() {
  gate_.EndWatch();
  if (enabled_) recount_ = allocated_ = true;
  if (idle_) wake_.Signal();
}

void Spiller::OnFreed() {
  if (!enabled_) return;
  recount_ = true;
  if (idle_) wake_.Signal();
}

void Spiller::OnContextEnded(CUcontext context) {
  contexts_.OnEnded(context);
  engine_.OnContextEnded(context);
  OnFreed();
}

SpillFigures Spiller::Count(std::optional<Bytes> returning) {
  SpillFigures figures;
  for (const HostCopy& copy : parts_.memory.unused_copies()) figures.host += copy.size();
  // Gigabytes take seconds to unpin, and the daemon must not take the host for full meanwhile.
  figures.kept = figures.host;
  for (const Chunk& chunk : parts_.memory.chunks()) {
    figures.host += HostBytesOf(chunk);
    if (!chunk.physical) {
      figures.spilled += chunk.size;
      continue;
    }
    figures.kept += HostBytesOf(chunk);
    if (chunk.movable) (chunk.shared ? figures.exported : figures.movable) += chunk.size;
  }
  reporter_.SetFigures(figures, returning);
  return figures;
}

// Watching.

// It never waits for the memory's lock, since it must report a move's progress meanwhile.
Instant Spiller::Watch() {
  parts_.shim.change_exemption(1);
  const absl::Cleanup restore = [this] { parts_.shim.change_exemption(-1); };
  const Instant recheck = RecheckMovable(Now());
  bool more_to_do = true;
  if (const std::unique_lock no_move(move_mutex_, std::try_to_lock); no_move) {
    UpdateIdleness(Now());
    if (known_idle()) parts_.when_idle();
    more_to_do = enabled_ && DiscardCopies();
    if (recount_.exchange(false)) {
      const auto lock = parts_.memory.Lock();
      if (!Count().movable.zero()) engine_.Prepare();
    }
  }
  const Instant resend = std::min(recheck, reporter_.Send());
  if (more_to_do || !idle_)
    return std::min(resend, Now() + (more_to_do ? kEventPatience : kWatchInterval));
  return reporter_.figures().kept.zero()
             ? resend
             : std::min(resend, Now() + AgentTiming::kHostCheckInterval);
}

// The daemon lends others' caches only for movable memory, so it must hear of a reason before it
// asks for a spill. Not behind a closed gate, where a thread may wait with the loader's lock.
Instant Spiller::RecheckMovable(Instant now) {
  if (!allocated_ || gate_.closed()) return kNever;
  if (now < checked_at_ + AgentTiming::kMovableCheckInterval) {
    return checked_at_ + AgentTiming::kMovableCheckInterval;
  }
  allocated_ = false;
  checked_at_ = now;
  CheckMovable();
  return kNever;
}

bool Spiller::CheckMovable() {
  const std::lock_guard one_at_a_time(check_mutex_);
  const std::string reason = WhyUnmovableNow(parts_.shim);
  reporter_.SetWhyUnmovable(reason);
  return reason.empty();
}

// A process that is never spilled may begin captures that the agent does not see, and a question to
// the device would break those. So there a quiet gate is enough.
void Spiller::UpdateIdleness(Instant now) {
  if (!gate_.Watch()) {
    quiet_since_ = now;
    idle_ = false;
  } else if (!idle_ && now - quiet_since_ >= AgentTiming::kIdleAfter &&
             (!enabled_ || CheckDeviceIsIdle() == CUDA_SUCCESS)) {
    // A call that ends the watch from here on sees `idle_`, and wakes this thread.
    idle_ = true;
    idle_ = gate_.quiet();
  }
  reporter_.SetIdleSince(idle_ ? std::optional(quiet_since_) : std::nullopt);
}

CUresult Spiller::CheckDeviceIsIdle() {
  const ClosableSection::Entry no_capture(parts_.outside_captures);
  if (!no_capture) return CUDA_ERROR_NOT_READY;
  const auto lock = parts_.memory.Lock();
  return contexts_.AwaitWork(kEventPatience);
}

// One at a time, since the program's allocations wait meanwhile. Returns whether more may be left.
bool Spiller::DiscardCopies() {
  const ClosableSection::Entry no_capture(parts_.outside_captures);
  if (!no_capture) return drop_kept_;
  const bool drop_kept =
      drop_kept_.exchange(false) || (!reporter_.figures().kept.zero() && HostRoom().zero());
  auto lock = parts_.memory.Lock();
  std::vector<HostCopy>& unused = parts_.memory.unused_copies();
  for (Chunk& chunk : parts_.memory.chunks()) {
    if (!drop_kept) break;
    if (!chunk.physical) continue;
    for (Piece& piece : std::exchange(chunk.pieces, {})) {
      if (piece.copy) unused.push_back(std::move(piece.copy));
    }
  }
  for (const Instant until = Now() + kEventPatience * 4; !unused.empty() && Now() < until;
       unused.pop_back()) {
    engine_.Discard(std::move(unused.back()));
    recount_ = true;
  }
  return !unused.empty();
}

// Spilling.

void Spiller::OnSpillNotice(const v1::Spill& notice) {
  const ClosableSection::Entry running(parts_.running);
  if (!running || stopped_) return;
  parts_.shim.change_exemption(1);
  const v1::SpillOutcome outcome = Spill(notice);
  parts_.shim.change_exemption(-1);
  Debug("asked to spill %d MiB: outcome %d", notice.bytes() >> 20, static_cast<int>(outcome));
  reporter_.Answer(notice.ask_id(), outcome);
}

// The caches are emptied behind the closed gate, so that a busy program does not refill them, and
// while its last work on the device ends.
v1::SpillOutcome Spiller::Spill(const v1::Spill& notice) {
  const auto reserved = [this] {
    const ReservationTracker::State state = parts_.daemon.tracker(0).state();
    return state.used + state.slack;
  };
  const Bytes before = reserved();
  if (!CheckMovable()) return v1::SPILL_OUTCOME_DONE;
  if (!notice.even_if_busy() && !gate_.quiet()) return v1::SPILL_OUTCOME_BUSY;

  const std::lock_guard moving(move_mutex_);
  const bool was_open = !gate_.closed();
  gate_.Close();
  for (CacheWatcher& cache : parts_.caches) {
    if (was_open) cache.BeginEmptying();
  }
  const bool drained = Drain(notice);
  if (drained && was_open) AwaitEmptying();
  for (CacheWatcher& cache : parts_.caches) cache.CancelEmptying();

  v1::SpillOutcome outcome = v1::SPILL_OUTCOME_BUSY;
  if (drained && (notice.even_if_busy() || gate_.quiet())) {
    // Only what has gone back for good counts: the program may have allocated some of it again.
    parts_.daemon.tracker(0).ReturnSlack();
    const Bytes given = before + granted_.size() - reserved();
    if (!granted_.size().zero()) reporter_.OnNotReturning(std::move(granted_));
    outcome = MoveOut(notice, Bytes(notice.bytes()) - given, Bytes(notice.most_bytes()) - given);
  }
  const auto lock = parts_.memory.Lock();
  if (Count().spilled.zero()) gate_.Open();
  return outcome;
}

// A thread that waits for memory or at the gate may hold the GIL or the allocator's lock. The
// emptying then cannot go on, and the cache is spilled like any other memory.
void Spiller::AwaitEmptying() {
  const auto emptying = [](const CacheWatcher& cache) { return cache.emptying(); };
  Bytes used = Bytes::Unlimited();
  Instant progress;
  while (std::any_of(parts_.caches.begin(), parts_.caches.end(), emptying) && !stopped_) {
    const ReservationTracker::State state = parts_.daemon.tracker(0).state();
    if (std::exchange(used, std::min(used, state.used)) > state.used) progress = Now();
    const Duration patience =
        state.blocked() ? AgentTiming::kEmptyingStall : AgentTiming::kEmptyCacheTimeout;
    if (Now() - progress > patience) return;
    std::this_thread::sleep_for(kDrainPoll);
  }
}

// Waits for the calls that are inside the gate, and then for their work. No capture can begin after
// that, since the call that begins one is gated.
bool Spiller::Drain(const v1::Spill& notice) {
  if (!notice.even_if_busy() && !gate_.quiet()) return false;
  const Instant deadline = After(Now(), std::chrono::milliseconds(notice.drain_ms()));
  while (!gate_.empty()) {
    if (Now() >= deadline || stopped_) return false;
    std::this_thread::sleep_for(kDrainPoll);
  }
  if (!ClosableSection::Entry(parts_.outside_captures)) return DrainInCapture(deadline);
  CUresult result = CheckDeviceIsIdle();
  while (result == CUDA_ERROR_NOT_READY && Now() < deadline && !stopped_) {
    std::this_thread::sleep_for(kDrainPoll);
    result = CheckDeviceIsIdle();
  }
  return result == CUDA_SUCCESS;
}

// A capture is short, so it is left to end unless it waits for memory. Two that waited for each
// other's would be deadlocked.
bool Spiller::DrainInCapture(Instant deadline) {
  if (!parts_.daemon.tracker(0).state().blocked()) return false;
  const auto lock = parts_.memory.Lock();
  return capture_drain_.Await(contexts_.All(), deadline);
}

v1::SpillOutcome Spiller::MoveOut(const v1::Spill& notice, Bytes wanted, Bytes most) {
  const Instant began = Now();
  const auto lock = parts_.memory.Lock();
  SpillFigures figures = Count();
  Bytes moved;
  CopyEngine::SpillPlan plan{.host_allowance = Bytes(notice.host_limit_bytes()) - figures.host,
                             .on_thread = [this] { parts_.shim.change_exemption(1); },
                             .on_away =
                                 [&](Chunk& chunk, Bytes new_host) {
                                   moved += chunk.size;
                                   figures.OnAway(chunk.size, HostBytesOf(chunk), new_host);
                                   reporter_.OnAway(figures, std::move(chunk.tracked));
                                 },
                             .stop = &stopped_};
  // Those with a kept copy first, since they may not have changed.
  Bytes chosen;
  for (const bool with_copy : {true, false}) {
    for (Chunk& chunk : parts_.memory.chunks()) {
      if (chosen >= wanted) break;
      if (!CanLeave(chunk) || HostBytesOf(chunk).zero() == with_copy || chosen + chunk.size > most)
        continue;
      plan.chunks.push_back(&chunk);
      chosen += chunk.size;
    }
  }
  const CopyEngine::Shortfall shortfall =
      plan.chunks.empty() ? CopyEngine::Shortfall::kNone : engine_.Spill(plan);
  if (!moved.zero()) reporter_.OnMoved(/*restore=*/false, moved, Now() - began);
  switch (shortfall) {
    case CopyEngine::Shortfall::kNone:
      return v1::SPILL_OUTCOME_DONE;
    case CopyEngine::Shortfall::kHostBudget:
      return v1::SPILL_OUTCOME_HOST_BUDGET;
    case CopyEngine::Shortfall::kHostFull:
      return v1::SPILL_OUTCOME_HOST_FULL;
    case CopyEngine::Shortfall::kFailed:
      break;
  }
  return v1::SPILL_OUTCOME_FAILED;
}

// Restoring.

CUresult Spiller::PassGate() {
  gate_.EndWatch();
  if (idle_) wake_.Signal();
  if (!gate_.closed()) return CUDA_SUCCESS;
  gate_.Leave();
  return RestoreAndEnter();
}

bool Spiller::OutsideGate(absl::FunctionRef<bool()> wait) {
  gate_.Leave();
  const bool granted = wait();
  if (gate_.Enter() || !granted) return granted;
  if (PassGate() == CUDA_SUCCESS) return true;
  gate_.Enter();  // The shim leaves once more.
  return false;
}

// A spill may come between two parts of a restore, and take back what the first has brought.
CUresult Spiller::RestoreAndEnter() {
  const DaemonClient::Wait wait = parts_.daemon.BeginRestoreWait();
  InterruptWatch signals;
  signals.Arm();
  parts_.daemon.tracker(0).OnHeldAtGate(true);
  const absl::Cleanup passed = [this] { parts_.daemon.tracker(0).OnHeldAtGate(false); };
  const std::lock_guard restoring(restore_mutex_);
  Bytes moved;
  Duration moving_time{};
  CUresult result = CUDA_SUCCESS;
  std::unique_lock moving(move_mutex_);
  while (true) {
    auto lock = parts_.memory.Lock();
    const Instant began = Now();
    const Bytes had = granted_.size();
    result = MoveIn();
    moved += had - granted_.size();
    moving_time += Now() - began;
    const Bytes away = Count(/*returning=*/granted_.size()).spilled;
    Bytes least = away;
    for (const Chunk& chunk : parts_.memory.chunks()) {
      if (!chunk.physical) least = std::min(least, chunk.size);
    }
    lock.unlock();
    if (!had.zero()) OnActivity();
    if (away.zero()) {
      gate_.Open();
      gate_.Enter();
      gate_.EndWatch();
      result = CUDA_SUCCESS;
      break;
    }
    const bool driver_refused = result == CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS && !driver_refused) break;
    if (driver_refused) reporter_.OnNotReturning(std::move(granted_));
    const Bytes left = granted_.size();
    moving.unlock();
    if (driver_refused) reporter_.Send();
    TrackedBytes more;
    const bool got =
        parts_.daemon.TakeToRestore(away - left, least - left, wait, driver_refused, more);
    moving.lock();
    result = CUDA_ERROR_OUT_OF_MEMORY;
    if (!got) break;
    granted_.Absorb(std::move(more));
    reporter_.SetReturning(granted_.size());
  }
  const bool unused = !granted_.size().zero();
  if (unused) reporter_.OnNotReturning(std::move(granted_));
  moving.unlock();
  if (!moved.zero()) reporter_.OnMoved(/*restore=*/true, moved, moving_time);
  // At once, since until then the daemon may count these bytes twice against the job's cap.
  if (!moved.zero() || unused) reporter_.Send();
  return result;
}

CUresult Spiller::MoveIn() {
  std::vector<Chunk*> chunks;
  Bytes room = granted_.size();
  for (Chunk& chunk : parts_.memory.chunks()) {
    if (chunk.physical || chunk.size > room) continue;
    chunks.push_back(&chunk);
    room -= chunk.size;
  }
  // A large chunk takes longer to copy than to make, which leaves time to make the small ones.
  std::stable_sort(chunks.begin(), chunks.end(),
                   [](const Chunk* a, const Chunk* b) { return a->size > b->size; });
  const CUresult result = chunks.empty() ? CUDA_SUCCESS : engine_.Restore(chunks);
  for (Chunk* chunk : chunks) {
    if (chunk->physical) chunk->tracked = granted_.Split(chunk->size);
  }
  return result;
}

}  // namespace mb::preload
