// The part of Heap that decides which idle segments go back to the source, and when: on a trim,
// before growing, and after Close.

#include <algorithm>
#include <chrono>
#include <tuple>
#include <utility>

#include "client/heap/heap.h"

namespace mb::heap {
namespace {

// A growing heap lets the background thread return segments first, so that the daemon need not
// charge both at once. It gives each step this long. Unmapping takes longer only if kernels run.
constexpr std::chrono::milliseconds kStartGrace(10);
constexpr std::chrono::milliseconds kUnmapGrace(3);
constexpr std::chrono::milliseconds kDaemonGrace(1000);

// Passes when none of a set of fences is running, even if one has faulted. The payload behind it
// polls them again to find out.
class FenceSetGate final : public stream::Gate {
 public:
  explicit FenceSetGate(FenceSet fences) : fences_(std::move(fences)) {}

  absl::StatusOr<bool> Passed() override { return fences_.Poll() != FenceSet::Progress::kRunning; }
  absl::Status Wait() override {
    fences_.Wait();
    return absl::OkStatus();
  }

 private:
  FenceSet fences_;
};

}  // namespace

// The fewest of `idle` that cover `wanted`, ending with the smallest that completes it.
std::vector<MappedSegment*> Heap::ChooseSegments(std::vector<MappedSegment*> idle, Bytes wanted) {
  std::stable_sort(idle.begin(), idle.end(), [](const MappedSegment* a, const MappedSegment* b) {
    return a->size() < b->size();
  });
  std::vector<MappedSegment*> chosen;
  while (!wanted.zero() && !idle.empty()) {
    const auto pick =
        std::partition_point(idle.begin(), idle.end() - 1,
                             [&](const MappedSegment* one) { return one->segment.size < wanted; });
    wanted -= (*pick)->segment.size;
    chosen.push_back(*pick);
    idle.erase(pick);
  }
  return chosen;
}

// The state of an idle segment's fences. Nothing if the segment is in use, or cannot go back for
// another reason.
std::optional<FenceSet::Progress> Heap::PollIdle(MappedSegment& mapped) {
  std::optional<FenceSet> fences = central_list_.FencesIfIdle(mapped);
  if (!fences) return std::nullopt;
  const FenceSet::Progress progress = fences->Poll();
  if (progress == FenceSet::Progress::kFaulted) {
    for (const Range& range : central_list_.TakeAllOf(mapped)) Quarantine(range);
    return std::nullopt;
  }
  // Such a chunk needs a wait for the whole device, which would break a capture.
  if (mapped.unfenced && chunk_space_ != nullptr && MayBeCapturing()) return std::nullopt;
  return progress;
}

// Has the parked queue's thread release the idle segments that are `unwanted`, once their fences
// have passed. Returns the bytes of those that wait for no fence.
uint64_t Heap::ScheduleRelease(const std::function<bool(const MappedSegment&)>& unwanted) {
  uint64_t ready = 0;
  Bytes lost;
  std::vector<MappedSegment*> scheduled;
  for (auto& [base, mapped] : segments_) {
    if (!unwanted(mapped)) continue;
    if (const std::optional<FenceSet::Progress> progress = PollIdle(mapped)) {
      mapped.release_scheduled = true;
      scheduled.push_back(&mapped);
      if (progress == FenceSet::Progress::kFinished) ready += mapped.size();
    } else if (closed_ && std::exchange(mapped.never_releasable, false)) {
      lost += mapped.segment.size;
    }
  }
  if (!lost.zero()) settings_.parked.Leak({settings_.source, lost}, "a stream has faulted");
  ParkUntilFencesPass(scheduled);
  return ready;
}

// Where the segments go that the heap releases of its own accord. Chunks can serve any growth, and
// a closed heap's segments may serve the next heap, so those go to the daemon's pool. Any other
// segment is released because the heap needs a different one, and goes to the driver.
ReturnTo Heap::ReleaseDestination() const {
  return chunk_space_ != nullptr || closed_ ? ReturnTo::kPool : ReturnTo::kDriver;
}

// Like ScheduleRelease, but gives the segments that are ready a chance to go before it returns. It
// never waits for a kernel.
void Heap::ReleaseUnwanted(Lock& lock, const std::function<bool(const MappedSegment&)>& unwanted) {
  if (!settings_.release_blocks) {
    std::vector<MappedSegment*> ready;
    for (auto& [base, mapped] : segments_) {
      if (unwanted(mapped) && PollIdle(mapped) == FenceSet::Progress::kFinished) {
        ready.push_back(&mapped);
      }
    }
    ReleaseSegments(lock, ready, ReleaseDestination());
  }
  const uint64_t ready = ScheduleRelease(unwanted);
  if (ready != 0 && outgoing_bytes_ == 0 && !closed_) AwaitRelease(lock, ready);
}

// Waits until `bytes` more have been released, but only for as long as that makes progress.
void Heap::AwaitRelease(Lock& lock, uint64_t bytes) {
  const uint64_t goal = released_bytes_ + bytes;
  const auto state = [&] {
    return std::tuple(unmaps_started_, bytes_awaiting_source_, released_bytes_);
  };
  for (auto grace = kStartGrace; released_bytes_ < goal;) {
    const auto seen = state();
    if (!release_progress_.wait_for(lock, grace, [&] { return state() != seen; })) return;
    grace = bytes_awaiting_source_ > 0 ? kDaemonGrace : kUnmapGrace;
  }
}

// Has OnFencesPassed run when the fences of the `idle` segments have passed. Segments that wait for
// the same fences share a payload.
void Heap::ParkUntilFencesPass(const std::vector<MappedSegment*>& idle) {
  struct Group {
    FenceSet fences;
    Bytes bytes;
    std::vector<uintptr_t> bases;
  };
  std::map<std::vector<uint64_t>, Group> groups;
  for (MappedSegment* mapped : idle) {
    if (std::exchange(mapped->callback_parked, true)) continue;
    FenceSet fences = central_list_.FencesIfIdle(*mapped).value_or(FenceSet());
    std::vector<uint64_t> sequences;
    for (const StreamFence& stream_fence : fences.all()) sequences.push_back(stream_fence.sequence);
    Group& group = groups[sequences];
    group.fences = std::move(fences);
    group.bytes += mapped->segment.size;
    group.bases.push_back(mapped->base());
  }
  for (auto& entry : groups) {
    Group& group = entry.second;
    const auto on_passed = [self = shared_from_this(), bases = std::move(group.bases)](void*) {
      self->OnFencesPassed(bases);
    };
    settings_.parked.Park(std::make_shared<FenceSetGate>(std::move(group.fences)),
                          {.owner = {nullptr, on_passed}, .bytes = group.bytes, .blocks = true});
  }
}

void Heap::OnFencesPassed(const std::vector<uintptr_t>& bases) {
  Lock lock(mutex_);
  for (const uintptr_t base : bases) {
    if (const auto found = segments_.find(base); found != segments_.end()) {
      found->second.callback_parked = false;
    }
  }
  std::vector<MappedSegment*> ready;
  for (auto& [base, mapped] : segments_) {
    if (mapped.release_scheduled && PollIdle(mapped) == FenceSet::Progress::kFinished) {
      ready.push_back(&mapped);
    }
  }
  ReleaseSegments(lock, ready, ReleaseDestination());
  ScheduleRelease([](const MappedSegment& mapped) { return mapped.release_scheduled; });
  NotifyIdle();
}

Bytes Heap::Trim(Bytes wanted, bool wait) {
  if (fork_detector_.inherited() || wanted.zero()) return {};
  Lock lock(mutex_);
  const Bytes released = TrimLocked(lock, wanted, wait, ReturnTo::kPool);
  aliases_.ForgetRetired();
  return released;
}

Bytes Heap::TrimLocked(Lock& lock, Bytes wanted, bool wait, ReturnTo to) {
  Bytes released;
  const auto release_ready = [&] {
    std::vector<MappedSegment*> ready;
    for (auto& [base, mapped] : segments_) {
      if (PollIdle(mapped) == FenceSet::Progress::kFinished) ready.push_back(&mapped);
    }
    released += ReleaseSegments(lock, ChooseSegments(std::move(ready), wanted - released), to);
    peak_since_trim_ = reserved_.used;
    regrowths_ = 0;
  };
  ForceDeferredFrees();
  // Chunks that are ready now would otherwise merge with newer frees, and wait for their fences.
  if (chunk_space_ != nullptr) release_ready();
  RearmIdleNotifications();
  if (released >= wanted) return released;
  // The caches of a closed heap are empty, and their streams may be gone.
  for (size_t i = 0; !closed_ && i < caches_.all().size(); ++i) FlushIdle(*caches_.all()[i]);
  release_ready();
  if (released >= wanted) return released;
  FenceSet unfinished;
  std::vector<MappedSegment*> pending;
  for (auto& [base, mapped] : segments_) {
    if (!PollIdle(mapped)) continue;
    unfinished.Add(central_list_.FencesIfIdle(mapped).value_or(FenceSet()));
    pending.push_back(&mapped);
  }
  if (!wait) {
    ParkUntilFencesPass(pending);  // So that the watcher hears when their fences have passed.
    return released;
  }
  lock.unlock();
  unfinished.Wait();
  lock.lock();
  release_ready();
  // What other threads are returning counts as room too, but only once it has gone.
  const uint64_t goal = released_bytes_ + outgoing_bytes_;
  if (released < wanted) release_progress_.wait(lock, [&] { return released_bytes_ >= goal; });
  return released;
}

void Heap::WatchIdle(std::function<void()> wake) {
  if (fork_detector_.inherited()) return;
  const std::lock_guard lock(mutex_);
  idle_callback_.swap(wake);
  RearmIdleNotifications();
}

// A cache reports idle memory once, and then keeps quiet until the next trim has called this.
void Heap::RearmIdleNotifications() {
  for (const std::unique_ptr<StreamCache>& cache : caches_.all()) {
    const std::lock_guard guard(cache->lock);
    cache->notify_on_idle = idle_callback_ != nullptr;
  }
}

void Heap::NotifyIdle() const {
  if (idle_callback_ != nullptr) idle_callback_();
}

void Heap::LockAndNotifyIdle() {
  const std::lock_guard lock(mutex_);
  NotifyIdle();
}

}  // namespace mb::heap
