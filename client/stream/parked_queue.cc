#include "client/stream/parked_queue.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "client/stream/process_lifetime.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/threads.h"

namespace mb::stream {
namespace {

// The thread polls quickly after any change, and ever more slowly while gates stay shut.
constexpr std::chrono::microseconds kFirstPause(100);
constexpr std::chrono::microseconds kLongestPause(10'000);

// Keeps `owner` alive for good, and reachable, so that leak checkers do not report it again.
void Abandon(std::shared_ptr<void> owner) {
  struct Abandoned {
    std::shared_ptr<void> owner;
    Abandoned* next = nullptr;
  };
  static std::atomic<Abandoned*> all = nullptr;
  auto* abandoned = new Abandoned{std::move(owner)};
  abandoned->next = all.exchange(abandoned);
}

// A gate for the legacy stream, which cannot be fenced while a capture is going on. That stream is
// never destroyed, so this records the fence once the capture has ended.
class PostCaptureFence final : public Gate {
 public:
  PostCaptureFence(std::shared_ptr<StreamBackend> stream_backend, Stream stream)
      : stream_backend_(std::move(stream_backend)), stream_(stream) {}

  absl::StatusOr<bool> Passed() override {
    if (fence_ == nullptr) {
      MB_ASSIGN_OR_RETURN(const Capture capture, stream_backend_->CaptureOf(stream_));
      if (capture.state != Capture::State::kNone) return false;
      MB_ASSIGN_OR_RETURN(fence_, stream_backend_->Record(stream_));
    }
    return fence_->Passed();
  }

  absl::Status Wait() override {
    MB_RETURN_IF_ERROR(Passed().status());
    if (fence_ == nullptr) return absl::UnavailableError("a capture is still going on");
    return fence_->Wait();
  }

 private:
  const std::shared_ptr<StreamBackend> stream_backend_;
  Stream stream_;
  std::shared_ptr<Fence> fence_;
};

}  // namespace

class ParkedQueue::State : public std::enable_shared_from_this<State> {
 public:
  enum class PassKind { kSweep, kSweepIncludingBlocking, kBackground, kDrain };

  bool inherited() const { return fork_detector_.inherited(); }
  static bool InsideDrop() { return current_drop.queue != nullptr; }

  void StartThread() {
    // The application's signal handlers should run on its own threads.
    const ScopedSignalBlock block;
    std::thread([self = shared_from_this()] {
      self->Run();
      // Payloads that an exit leaves parked may be all that still refers to the queue.
      if (ExitGuard::Exiting()) Abandon(self);
    }).detach();
  }

  void Park(std::shared_ptr<Gate> gate, Payload payload) {
    std::list<Entry> entry;
    entry.push_back({std::move(gate), std::move(payload)});
    std::unique_lock lock(mutex_);
    entry.front().sequence = current_drop.queue == this ? current_drop.sequence : ++last_sequence_;
    ++counters_.parked;
    counters_.parked_bytes += entry.front().payload.bytes;
    entries_.splice(entries_.end(), entry);
    pause_ = kFirstPause;
    WakeIfAsleep(lock);
  }

  void Leak(Payload payload, std::string_view why) {
    std::fprintf(stderr, "membroker: leaking %s whose work cannot be proved finished: %s\n",
                 payload.bytes.zero() ? "a payload" : FormatBytes(payload.bytes).c_str(),
                 Printable(why).c_str());
    Abandon(std::move(payload.owner));
    const std::lock_guard lock(mutex_);
    ++counters_.leaked;
    counters_.leaked_bytes += payload.bytes;
  }

  // Goes once through the entries with a sequence up to `last`, and returns how many it dropped.
  size_t RunPass(PassKind kind, uint64_t last = UINT64_MAX) {
    size_t dropped = 0;
    std::unique_lock lock(mutex_);
    for (auto next = entries_.begin(), end = entries_.end(); next != end;) {
      Entry& entry = *next;
      if (entry.claimed || entry.sequence > last ||
          (kind == PassKind::kSweep && entry.payload.blocks)) {
        ++next;
        continue;
      }
      if (kind == PassKind::kBackground && ExitGuard::Exiting()) break;
      last = std::min(last, last_sequence_);  // Or a busy producer would keep this pass going.
      entry.claimed = true;
      entry.claimed_by_drain = kind == PassKind::kDrain;
      lock.unlock();
      const Outcome outcome = TryDrop(entry, kind);
      lock.lock();
      entry.claimed = false;
      if (outcome == Outcome::kKept) {
        entry.postponed |= kind == PassKind::kDrain;
        ++next;
      } else {
        dropped += outcome == Outcome::kDropped ? 1 : 0;
        ++removed_count_;
        --counters_.parked;
        counters_.parked_bytes -= entry.payload.bytes;
        next = entries_.erase(next);
      }
      if (waiting_threads_ > 0) entry_unclaimed_.notify_all();
    }
    return dropped;
  }

  bool SweepIncludingBlocking() {
    std::unique_lock lock(mutex_);
    const uint64_t last = last_sequence_;
    const uint64_t removed_before = removed_count_;
    lock.unlock();
    RunPass(PassKind::kSweepIncludingBlocking, last);
    lock.lock();
    // An entry that a drain has claimed may be waiting for its work, which this call must not do.
    const auto busy = [&](const Entry& entry) {
      return entry.sequence <= last && entry.claimed && !entry.claimed_by_drain;
    };
    ++waiting_threads_;
    while (current_drop.queue == nullptr && std::any_of(entries_.begin(), entries_.end(), busy)) {
      entry_unclaimed_.wait(lock);
    }
    --waiting_threads_;
    return removed_count_ != removed_before;
  }

  size_t Drain() {
    std::unique_lock lock(mutex_);
    const uint64_t last = last_sequence_;
    for (Entry& entry : entries_) entry.postponed = false;
    const auto covered = [&](const Entry& entry) {
      return entry.sequence <= last && !entry.postponed;
    };
    const auto claimable = [&](const Entry& entry) { return covered(entry) && !entry.claimed; };
    size_t dropped = 0;
    ++waiting_threads_;
    while (true) {
      if (std::any_of(entries_.begin(), entries_.end(), claimable)) {
        lock.unlock();
        dropped += RunPass(PassKind::kDrain, last);
        lock.lock();
      } else if (current_drop.queue == nullptr &&
                 std::any_of(entries_.begin(), entries_.end(), covered)) {
        // A drain from inside a payload does not wait for claimed entries: one of them is its own.
        entry_unclaimed_.wait(lock);
      } else {
        break;
      }
    }
    --waiting_threads_;
    return dropped;
  }

  ParkedCounters Counters() {
    const std::lock_guard lock(mutex_);
    ParkedCounters counters = counters_;
    counters.submissions = submissions_;
    return counters;
  }

  void CountSubmission(int change) { submissions_ += change; }

  void LetThreadEnd() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    WakeIfAsleep(lock);
  }

 private:
  // A thread claims an entry to work on it without the lock. The entry stays in the list meanwhile,
  // which keeps that thread's iterator valid.
  struct Entry {
    std::shared_ptr<Gate> gate;
    Payload payload;
    // Tells a drain which entries came before it. What a payload parks as it is dropped inherits
    // its sequence.
    uint64_t sequence = 0;
    bool claimed = false;
    bool claimed_by_drain = false;
    bool postponed = false;  // A drain has found that its gate waits for a capture to end.
  };
  enum class Outcome { kKept, kDropped, kLeaked };
  // The entry that this thread is dropping, if `queue` is set.
  struct CurrentDrop {
    const State* queue;
    uint64_t sequence;
  };

  // Drops the claimed entry's payload if its gate has passed. Only a drain waits for the gate.
  Outcome TryDrop(Entry& entry, PassKind kind) {
    const CurrentDrop outer = std::exchange(current_drop, {this, entry.sequence});
    Outcome outcome = Outcome::kDropped;
    if (entry.gate != nullptr && !entry.gate->Passed().value_or(false)) {
      const bool waits = kind == PassKind::kDrain;
      const absl::Status waited = waits ? entry.gate->Wait() : absl::OkStatus();
      if (!waits || absl::IsUnavailable(waited)) {
        outcome = Outcome::kKept;
      } else if (!waited.ok()) {
        Leak({std::move(entry.payload.owner), entry.payload.bytes}, waited.ToString());
        outcome = Outcome::kLeaked;
      }
    }
    if (outcome != Outcome::kKept) {
      entry.gate.reset();
      entry.payload.owner.reset();
    }
    current_drop = outer;
    return outcome;
  }

  // A thread that is polling needs no signal, which spares most frees a system call.
  void WakeIfAsleep(std::unique_lock<std::mutex>& lock) {
    if (!std::exchange(asleep_, false)) return;
    lock.unlock();
    wake_.notify_one();
  }

  void Run() {
    pthread_setname_np(pthread_self(), "mb-parked");
    std::unique_lock lock(mutex_);
    while (!ExitGuard::Exiting() && !(closed_ && entries_.empty())) {
      if (entries_.empty()) {
        asleep_ = true;
        wake_.wait(lock, [&] { return !asleep_; });
        continue;
      }
      lock.unlock();
      size_t dropped = 0;
      {
        const ExitGuard guard;
        dropped = RunPass(PassKind::kBackground);
      }
      lock.lock();
      pause_ = dropped > 0 ? kFirstPause : std::min(pause_ * 2, kLongestPause);
      if (!entries_.empty()) wake_.wait_for(lock, pause_);
    }
  }

  static inline thread_local CurrentDrop current_drop = {nullptr, 0};

  const ForkDetector fork_detector_;
  std::atomic<uint64_t> submissions_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable entry_unclaimed_;
  std::list<Entry> entries_;
  ParkedCounters counters_;
  uint64_t last_sequence_ = 0;
  uint64_t removed_count_ = 0;
  std::chrono::microseconds pause_ = kFirstPause;
  int waiting_threads_ = 0;
  bool asleep_ = false;
  bool closed_ = false;
};

ParkedQueue::ParkedQueue() {
  [[maybe_unused]] static const bool armed = (ExitGuard::Arm(), true);
  auto state = std::make_shared<State>();
  state->StartThread();
  state_.reset(state.get(), [state](State*) {
    // What the thread leaves behind at an exit or a fork may still be in use on the device.
    if (state->inherited() || ExitGuard::Exiting()) return Abandon(state);
    state->LetThreadEnd();
  });
}

void ParkedQueue::Park(std::shared_ptr<Gate> gate, Payload payload) const {
  if (!state_->inherited()) return state_->Park(std::move(gate), std::move(payload));
  Abandon(std::move(gate));
  Abandon(std::move(payload.owner));
}

absl::Status ParkedQueue::ParkAfter(const std::shared_ptr<StreamBackend>& stream_backend,
                                    Stream stream, Payload payload) const {
  if (state_->inherited()) {
    Abandon(std::move(payload.owner));
    return InheritedError();
  }
  const absl::StatusOr<Capture> capture = stream_backend->CaptureOf(stream);
  if (capture.ok() && capture->state == Capture::State::kActive) {
    return RetainForGraph(*stream_backend, capture->graph, std::move(payload));
  }
  const auto gate = [&]() -> absl::StatusOr<std::shared_ptr<Gate>> {
    MB_RETURN_IF_ERROR(capture.status());
    if (capture->state == Capture::State::kNone) return stream_backend->Record(stream);
    if (capture->state == Capture::State::kImplicit) {
      return std::make_shared<PostCaptureFence>(stream_backend, stream);
    }
    return absl::FailedPreconditionError("the stream's capture has failed; end it before freeing");
  }();
  if (gate.ok()) {
    Park(*gate, std::move(payload));
  } else {
    Leak(std::move(payload), gate.status().ToString());
  }
  return gate.status();
}

absl::Status ParkedQueue::RetainForGraph(StreamBackend& stream_backend, Graph graph,
                                         Payload payload) const {
  struct GraphPayload {
    ParkedQueue queue;
    Payload payload;
  };
  auto* retained = new GraphPayload{*this, std::move(payload)};
  // Parking makes no CUDA call, and leaves the payload's destructor to another thread.
  const auto released = [](void* argument) {
    const std::unique_ptr<GraphPayload> own(static_cast<GraphPayload*>(argument));
    own->queue.Park(nullptr, std::move(own->payload));
  };
  absl::Status status = state_->inherited()
                            ? InheritedError()
                            : stream_backend.CallWhenGraphDestroyed(graph, released, retained);
  if (!status.ok()) {
    Leak(std::move(retained->payload), status.ToString());
    delete retained;
  }
  return status;
}

void ParkedQueue::Leak(Payload payload, std::string_view why) const {
  if (state_->inherited()) return Abandon(std::move(payload.owner));
  state_->Leak(std::move(payload), why);
}

// These hold a copy of the handle, because a payload may own the caller's.
size_t ParkedQueue::Sweep() const {
  const std::shared_ptr<State> state = state_;
  return state->inherited() ? 0 : state->RunPass(State::PassKind::kSweep);
}

bool ParkedQueue::SweepIncludingBlocking() const {
  const std::shared_ptr<State> state = state_;
  return !state->inherited() && state->SweepIncludingBlocking();
}

size_t ParkedQueue::Drain() const {
  const std::shared_ptr<State> state = state_;
  return state->inherited() ? 0 : state->Drain();
}

bool ParkedQueue::InsideDrop() { return State::InsideDrop(); }

size_t ParkedQueue::Pending() const { return Counters().parked; }

ParkedCounters ParkedQueue::Counters() const {
  return state_->inherited() ? ParkedCounters{} : state_->Counters();
}

void ParkedQueue::CountSubmission(int change) const { state_->CountSubmission(change); }

}  // namespace mb::stream
