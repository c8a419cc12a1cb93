// Which idle segments go back to the source, and when.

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

// Opens when no fence is running. Whoever was waiting then finds out how they ended.
class MarksGate final : public stream::Gate {
 public:
  explicit MarksGate(Marks marks) : marks_(std::move(marks)) {}

  absl::StatusOr<bool> Passed() override { return marks_.Poll() != Marks::Progress::kRunning; }
  absl::Status Wait() override {
    marks_.Wait();
    return absl::OkStatus();
  }

 private:
  Marks marks_;
};

}  // namespace

// The fewest of `idle` that cover `wanted`, ending with the smallest that completes it.
std::vector<Holding*> Heap::Choose(std::vector<Holding*> idle, Bytes wanted) {
  std::stable_sort(idle.begin(), idle.end(),
                   [](const Holding* a, const Holding* b) { return a->size() < b->size(); });
  std::vector<Holding*> chosen;
  while (!wanted.zero() && !idle.empty()) {
    const auto pick = std::partition_point(idle.begin(), idle.end() - 1, [&](const Holding* one) {
      return one->segment.size < wanted;
    });
    wanted -= (*pick)->segment.size;
    chosen.push_back(*pick);
    idle.erase(pick);
  }
  return chosen;
}

// How far the work on a segment has got, or nothing if it cannot go back yet for another reason.
std::optional<Marks::Progress> Heap::PollIdle(Holding& holding) {
  std::optional<Marks> marks = pool_.IdleBehind(holding);
  if (!marks) return std::nullopt;
  const Marks::Progress progress = marks->Poll();
  if (progress == Marks::Progress::kFaulted) {
    for (const Range& range : pool_.TakeAllOf(holding)) Quarantine(range);
    return std::nullopt;
  }
  // Such a chunk needs a wait for the whole device, which would break a capture.
  if (holding.unfenced && space_ != nullptr && MayBeCapturing()) return std::nullopt;
  return progress;
}

// Has the background thread return the idle segments that are `unwanted`, and tells how many bytes
// of them wait for no fence.
uint64_t Heap::SendOff(const std::function<bool(const Holding&)>& unwanted) {
  uint64_t ready = 0;
  Bytes lost;
  std::vector<Holding*> leaving;
  for (auto& [base, holding] : holdings_) {
    if (!unwanted(holding)) continue;
    if (const std::optional<Marks::Progress> progress = PollIdle(holding)) {
      holding.leaving = true;
      leaving.push_back(&holding);
      if (progress == Marks::Progress::kFinished) ready += holding.size();
    } else if (closed_ && std::exchange(holding.tainted, false)) {
      lost += holding.segment.size;
    }
  }
  if (!lost.zero()) settings_.parked.Leak({settings_.source, lost}, "a stream has faulted");
  Follow(leaving);
  return ready;
}

// For what the heap returns of its own accord. Chunks serve any growth, and a closed heap's
// segments may serve the next heap. Any other segment goes because the heap needs a different one.
ReturnTo Heap::HomeOfUnwanted() const {
  return space_ != nullptr || closed_ ? ReturnTo::kPool : ReturnTo::kDriver;
}

// SendOff, and a chance for it to take effect that does not depend on any kernel.
void Heap::Dismiss(Lock& lock, const std::function<bool(const Holding&)>& unwanted) {
  if (!settings_.release_blocks) {
    std::vector<Holding*> ready;
    for (auto& [base, holding] : holdings_) {
      if (unwanted(holding) && PollIdle(holding) == Marks::Progress::kFinished) {
        ready.push_back(&holding);
      }
    }
    Release(lock, ready, HomeOfUnwanted());
  }
  const uint64_t ready = SendOff(unwanted);
  if (ready != 0 && releasing_ == 0 && !closed_) AwaitReturn(lock, ready);
}

void Heap::AwaitReturn(Lock& lock, uint64_t bytes) {
  const uint64_t goal = released_ + bytes;
  const auto state = [&] { return std::tuple(unmaps_, surrendering_, released_); };
  for (auto grace = kStartGrace; released_ < goal;) {
    const auto seen = state();
    if (!release_progress_.wait_for(lock, grace, [&] { return state() != seen; })) return;
    grace = surrendering_ > 0 ? kDaemonGrace : kUnmapGrace;
  }
}

// Has Revisit run when their fences have passed. Those that wait for the same ones share a payload.
void Heap::Follow(const std::vector<Holding*>& idle) {
  struct Group {
    Marks marks;
    Bytes bytes;
    std::vector<uintptr_t> bases;
  };
  std::map<std::vector<uint64_t>, Group> groups;
  for (Holding* holding : idle) {
    if (std::exchange(holding->followed, true)) continue;
    Marks marks = pool_.IdleBehind(*holding).value_or(Marks());
    std::vector<uint64_t> fences;
    for (const Mark& mark : marks.all()) fences.push_back(mark.order);
    Group& group = groups[fences];
    group.marks = std::move(marks);
    group.bytes += holding->segment.size;
    group.bases.push_back(holding->base());
  }
  for (auto& entry : groups) {
    Group& group = entry.second;
    const auto revisit = [self = shared_from_this(), bases = std::move(group.bases)](void*) {
      self->Revisit(bases);
    };
    settings_.parked.Park(std::make_shared<MarksGate>(std::move(group.marks)),
                          {.owner = {nullptr, revisit}, .bytes = group.bytes, .blocks = true});
  }
}

void Heap::Revisit(const std::vector<uintptr_t>& bases) {
  Lock lock(mutex_);
  for (const uintptr_t base : bases) {
    if (const auto found = holdings_.find(base); found != holdings_.end()) {
      found->second.followed = false;
    }
  }
  std::vector<Holding*> ready;
  for (auto& [base, holding] : holdings_) {
    if (holding.leaving && PollIdle(holding) == Marks::Progress::kFinished)
      ready.push_back(&holding);
  }
  Release(lock, ready, HomeOfUnwanted());
  SendOff([](const Holding& holding) { return holding.leaving; });
  Announce();
}

Bytes Heap::Trim(Bytes wanted, bool wait) {
  if (origin_.inherited() || wanted.zero()) return {};
  Lock lock(mutex_);
  return TrimLocked(lock, wanted, wait, ReturnTo::kPool);
}

Bytes Heap::TrimLocked(Lock& lock, Bytes wanted, bool wait, ReturnTo to) {
  Bytes given;
  const auto release_ready = [&] {
    std::vector<Holding*> ready;
    for (auto& [base, holding] : holdings_) {
      if (PollIdle(holding) == Marks::Progress::kFinished) ready.push_back(&holding);
    }
    given += Release(lock, Choose(std::move(ready), wanted - given), to);
    level_ = reserved_.used;
    encores_ = 0;
  };
  SettleDeferred();
  // Chunks that are ready now would otherwise merge with newer frees, and wait for their fences.
  if (space_ != nullptr) release_ready();
  Rewatch();
  if (given >= wanted) return given;
  // The lanes of a closed heap are empty, and their streams may be gone.
  for (size_t i = 0; !closed_ && i < lanes_.all().size(); ++i) GatherIdle(*lanes_.all()[i]);
  release_ready();
  if (given >= wanted) return given;
  Marks unfinished;
  std::vector<Holding*> pending;
  for (auto& [base, holding] : holdings_) {
    if (!PollIdle(holding)) continue;
    unfinished.Add(pool_.IdleBehind(holding).value_or(Marks()));
    pending.push_back(&holding);
  }
  if (!wait) {
    Follow(pending);  // So that the watcher hears when their fences have passed.
    return given;
  }
  lock.unlock();
  unfinished.Wait();
  lock.lock();
  release_ready();
  // What other threads are returning counts as room too, but only once it has gone.
  const uint64_t goal = released_ + releasing_;
  if (given < wanted) release_progress_.wait(lock, [&] { return released_ >= goal; });
  return given;
}

void Heap::WatchIdle(std::function<void()> wake) {
  if (origin_.inherited()) return;
  const std::lock_guard lock(mutex_);
  wake_.swap(wake);
  Rewatch();
}

// A lane announces idle memory once, and then keeps quiet until the next trim has looked at it.
void Heap::Rewatch() {
  for (const std::unique_ptr<Lane>& lane : lanes_.all()) {
    const std::lock_guard guard(lane->lock);
    lane->watched = wake_ != nullptr;
  }
}

void Heap::Announce() const {
  if (wake_ != nullptr) wake_();
}

void Heap::LockAndAnnounce() {
  const std::lock_guard lock(mutex_);
  Announce();
}

}  // namespace mb::heap
