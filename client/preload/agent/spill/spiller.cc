#include "client/preload/agent/spill/spiller.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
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
      engine_(parts_.cuda, parts_.memory, contexts_),
      reporter_(parts_.daemon, wake_) {}

absl::Status Spiller::Start() {
  if (!parts_.daemon.MaySpill()) return absl::OkStatus();
  reporter_.SetWhyUnmovable(why_never_movable_);
  MB_RETURN_IF_ERROR(StartWorker("membroker-spill", wake_, parts_.running,
                                 [this] { return enabled_ ? Watch() : reporter_.Send(); }));
  parts_.daemon.HandleSpillsWith(enabled_, [this](const v1::Notice& notice) {
    if (notice.has_spill()) {
      strand_.Post([this, spill = notice.spill()] { OnSpillNotice(spill); });
      return;
    }
    drop_kept_ = drop_kept_ || notice.has_drop_kept_copies();
    reporter_.SendAgain();
  });
  return absl::OkStatus();
}

void Spiller::OnActivity() {
  if (!enabled_) return;
  gate_.EndWatch();
  recount_ = true;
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

SpillFigures Spiller::Count() {
  SpillFigures figures;
  for (const HostCopy& copy : parts_.memory.unused_copies()) figures.host += copy.size();
  for (const Chunk& chunk : parts_.memory.chunks()) {
    figures.host += HostBytesOf(chunk);
    if (!chunk.physical) {
      figures.spilled += chunk.size;
      continue;
    }
    figures.kept += HostBytesOf(chunk);
    if (chunk.movable) (chunk.shared ? figures.exported : figures.movable) += chunk.size;
  }
  reporter_.SetFigures(figures);
  return figures;
}

// Watching.

// It never waits for the memory's lock, since it must report a move's progress meanwhile.
Instant Spiller::Watch() {
  parts_.shim.change_exemption(1);
  const absl::Cleanup restore = [this] { parts_.shim.change_exemption(-1); };
  bool more_to_do = true;
  if (const std::unique_lock no_move(move_mutex_, std::try_to_lock); no_move) {
    UpdateIdleness(Now());
    if (idle_) parts_.when_idle();
    more_to_do = DiscardCopies();
    if (recount_.exchange(false)) {
      const auto lock = parts_.memory.Lock();
      if (!Count().movable.zero()) engine_.Prepare();
    }
  }
  const Instant resend = reporter_.Send();
  if (more_to_do || !idle_)
    return std::min(resend, Now() + (more_to_do ? kEventPatience : kWatchInterval));
  return reporter_.figures().kept.zero()
             ? resend
             : std::min(resend, Now() + AgentTiming::kHostCheckInterval);
}

void Spiller::UpdateIdleness(Instant now) {
  if (!gate_.Watch()) {
    quiet_since_ = now;
    idle_ = false;
  } else if (!idle_ && now - quiet_since_ >= AgentTiming::kIdleAfter &&
             CheckDeviceIsIdle() == CUDA_SUCCESS) {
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

v1::SpillOutcome Spiller::Spill(const v1::Spill& notice) {
  const std::string why_unmovable = WhyUnmovableNow(parts_.shim);
  reporter_.SetWhyUnmovable(why_unmovable);
  if (!why_unmovable.empty()) return v1::SPILL_OUTCOME_DONE;
  if (!notice.even_if_busy() && !gate_.quiet()) return v1::SPILL_OUTCOME_BUSY;

  ReservationTracker& tracker = parts_.daemon.tracker(0);
  const Bytes before = tracker.state().used;
  if (!gate_.closed()) parts_.empty_caches();
  const Bytes emptied = before - tracker.state().used;
  if (emptied >= Bytes(notice.bytes())) return v1::SPILL_OUTCOME_DONE;

  const std::lock_guard moving(move_mutex_);
  gate_.Close();
  const v1::SpillOutcome outcome = Drain(notice) ? MoveOut(notice, Bytes(notice.bytes()) - emptied,
                                                           Bytes(notice.most_bytes()) - emptied)
                                                 : v1::SPILL_OUTCOME_BUSY;
  const auto lock = parts_.memory.Lock();
  if (Count().spilled.zero()) gate_.Open();
  return outcome;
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
  // A capture could not end behind the closed gate.
  if (!ClosableSection::Entry(parts_.outside_captures)) return false;
  CUresult result = CheckDeviceIsIdle();
  while (result == CUDA_ERROR_NOT_READY && Now() < deadline && !stopped_) {
    std::this_thread::sleep_for(kDrainPoll);
    result = CheckDeviceIsIdle();
  }
  return result == CUDA_SUCCESS;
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

CUresult Spiller::RestoreAndEnter() {
  const std::lock_guard restoring(restore_mutex_);
  const Instant deadline = parts_.daemon.RestoreDeadline();
  TrackedBytes granted;  // For chunks that are still away.
  Bytes moved;
  Duration moving_time{};
  bool driver_refused = false;
  const auto report = [&] {
    reporter_.SetReturning(Bytes());
    if (!moved.zero()) reporter_.OnMoved(/*restore=*/true, moved, moving_time);
    // At once, since until then the daemon may count these bytes twice against the job's cap.
    if (!moved.zero() || !granted.size().zero()) reporter_.Send();
  };
  while (true) {
    std::unique_lock moving(move_mutex_);
    auto lock = parts_.memory.Lock();
    const Instant began = Now();
    const Bytes had = granted.size();
    const CUresult result = MoveIn(granted);
    moved += had - granted.size();
    moving_time += Now() - began;
    reporter_.SetReturning(granted.size());
    const Bytes away = Count().spilled;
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
    }
    moving.unlock();
    driver_refused = result == CUDA_ERROR_OUT_OF_MEMORY;
    if (away.zero() || (result != CUDA_SUCCESS && !driver_refused)) {
      report();
      return away.zero() ? CUDA_SUCCESS : result;
    }
    if (driver_refused) {
      reporter_.SetReturning(Bytes());
      reporter_.Send();
      granted = {};
    }
    if (!parts_.daemon.TakeToRestore(away - granted.size(), least - granted.size(), deadline,
                                     driver_refused, granted)) {
      report();
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    reporter_.SetReturning(granted.size());
  }
}

CUresult Spiller::MoveIn(TrackedBytes& granted) {
  std::vector<Chunk*> chunks;
  Bytes room = granted.size();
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
    if (chunk->physical) chunk->tracked = granted.Split(chunk->size);
  }
  return result;
}

}  // namespace mb::preload
