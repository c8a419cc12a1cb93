#include "client/stream/parked_queue.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "client/stream/process.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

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

// The legacy stream cannot be fenced while a capture is going on. It is never destroyed, so a fence
// recorded afterwards does as well.
class LateFence final : public Gate {
 public:
  LateFence(std::shared_ptr<Timeline> timeline, Stream stream)
      : timeline_(std::move(timeline)), stream_(stream) {}

  absl::StatusOr<bool> Passed() override {
    if (fence_ == nullptr) {
      MB_ASSIGN_OR_RETURN(const Capture capture, timeline_->CaptureOf(stream_));
      if (capture.state != Capture::State::kNone) return false;
      MB_ASSIGN_OR_RETURN(fence_, timeline_->Record(stream_));
    }
    return fence_->Passed();
  }

  absl::Status Wait() override {
    MB_RETURN_IF_ERROR(Passed().status());
    if (fence_ == nullptr) return absl::UnavailableError("a capture is still going on");
    return fence_->Wait();
  }

 private:
  const std::shared_ptr<Timeline> timeline_;
  Stream stream_;
  std::shared_ptr<Fence> fence_;
};

}  // namespace

class ParkedQueue::State : public std::enable_shared_from_this<State> {
 public:
  enum class Role { kSweep, kCollect, kBackground, kDrain };

  bool inherited() const { return origin_.inherited(); }
  static bool InsideDrop() { return dropping.queue != nullptr; }

  void StartThread() {
    // The application's signal handlers should run on its own threads.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const std::shared_ptr<void> restore(
        nullptr, [&](void*) { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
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
    entry.front().ticket = dropping.queue == this ? dropping.ticket : ++last_ticket_;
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

  // Goes once through the entries up to `last`, and returns how many it dropped.
  size_t Pass(Role role, uint64_t last = UINT64_MAX) {
    size_t dropped = 0;
    std::unique_lock lock(mutex_);
    for (auto next = entries_.begin(), end = entries_.end(); next != end;) {
      Entry& entry = *next;
      if (entry.in_hand || entry.ticket > last || (role == Role::kSweep && entry.payload.blocks)) {
        ++next;
        continue;
      }
      if (role == Role::kBackground && ExitGuard::Exiting()) break;
      last = std::min(last, last_ticket_);  // Or a busy producer would keep this pass going.
      entry.in_hand = true;
      entry.drained = role == Role::kDrain;
      lock.unlock();
      const Outcome outcome = Settle(entry, role);
      lock.lock();
      entry.in_hand = false;
      if (outcome == Outcome::kKept) {
        entry.postponed |= role == Role::kDrain;
        ++next;
      } else {
        dropped += outcome == Outcome::kDropped ? 1 : 0;
        ++settled_;
        --counters_.parked;
        counters_.parked_bytes -= entry.payload.bytes;
        next = entries_.erase(next);
      }
      if (draining_ > 0) put_down_.notify_all();
    }
    return dropped;
  }

  bool Collect() {
    std::unique_lock lock(mutex_);
    const uint64_t last = last_ticket_;
    const uint64_t settled = settled_;
    lock.unlock();
    Pass(Role::kCollect, last);
    lock.lock();
    // An entry in the hands of a drain may be waiting for its work.
    const auto busy = [&](const Entry& entry) {
      return entry.ticket <= last && entry.in_hand && !entry.drained;
    };
    ++draining_;
    while (dropping.queue == nullptr && std::any_of(entries_.begin(), entries_.end(), busy)) {
      put_down_.wait(lock);
    }
    --draining_;
    return settled_ != settled;
  }

  size_t Drain() {
    std::unique_lock lock(mutex_);
    const uint64_t last = last_ticket_;
    for (Entry& entry : entries_) entry.postponed = false;
    const auto covered = [&](const Entry& entry) {
      return entry.ticket <= last && !entry.postponed;
    };
    const auto takable = [&](const Entry& entry) { return covered(entry) && !entry.in_hand; };
    size_t dropped = 0;
    ++draining_;
    while (true) {
      if (std::any_of(entries_.begin(), entries_.end(), takable)) {
        lock.unlock();
        dropped += Pass(Role::kDrain, last);
        lock.lock();
      } else if (dropping.queue == nullptr &&
                 std::any_of(entries_.begin(), entries_.end(), covered)) {
        // A drain from inside a payload does not wait for other hands: one of them is its own.
        put_down_.wait(lock);
      } else {
        break;
      }
    }
    --draining_;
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
  // An entry stays in the list while a thread has it in hand, which keeps that thread's place.
  struct Entry {
    std::shared_ptr<Gate> gate;
    Payload payload;
    // Orders entries against drains. What a payload parks as it is dropped inherits its ticket.
    uint64_t ticket = 0;
    bool in_hand = false;
    bool drained = false;    // The hand is a drain's.
    bool postponed = false;  // A drain has found that its gate waits for a capture to end.
  };
  enum class Outcome { kKept, kDropped, kLeaked };
  struct Dropping {
    const State* queue;
    uint64_t ticket;
  };

  Outcome Settle(Entry& entry, Role role) {
    const Dropping outer = std::exchange(dropping, {this, entry.ticket});
    Outcome outcome = Outcome::kDropped;
    if (entry.gate != nullptr && !entry.gate->Passed().value_or(false)) {
      const bool waits = role == Role::kDrain;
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
    dropping = outer;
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
        dropped = Pass(Role::kBackground);
      }
      lock.lock();
      pause_ = dropped > 0 ? kFirstPause : std::min(pause_ * 2, kLongestPause);
      if (!entries_.empty()) wake_.wait_for(lock, pause_);
    }
  }

  static inline thread_local Dropping dropping = {nullptr, 0};

  const Origin origin_;
  std::atomic<uint64_t> submissions_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable put_down_;
  std::list<Entry> entries_;
  ParkedCounters counters_;
  uint64_t last_ticket_ = 0;
  uint64_t settled_ = 0;
  std::chrono::microseconds pause_ = kFirstPause;
  int draining_ = 0;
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

absl::Status ParkedQueue::ParkAfter(const std::shared_ptr<Timeline>& timeline, Stream stream,
                                    Payload payload) const {
  if (state_->inherited()) {
    Abandon(std::move(payload.owner));
    return InheritedError();
  }
  const absl::StatusOr<Capture> capture = timeline->CaptureOf(stream);
  if (capture.ok() && capture->state == Capture::State::kActive) {
    return GiveToGraph(*timeline, capture->graph, std::move(payload));
  }
  const auto gate = [&]() -> absl::StatusOr<std::shared_ptr<Gate>> {
    MB_RETURN_IF_ERROR(capture.status());
    if (capture->state == Capture::State::kNone) return timeline->Record(stream);
    if (capture->state == Capture::State::kImplicit) {
      return std::make_shared<LateFence>(timeline, stream);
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

absl::Status ParkedQueue::GiveToGraph(Timeline& timeline, Graph graph, Payload payload) const {
  struct Gift {
    ParkedQueue queue;
    Payload payload;
  };
  auto* gift = new Gift{*this, std::move(payload)};
  // Parking makes no CUDA call, and leaves the payload's destructor to another thread.
  const auto released = [](void* argument) {
    const std::unique_ptr<Gift> own(static_cast<Gift*>(argument));
    own->queue.Park(nullptr, std::move(own->payload));
  };
  absl::Status status =
      state_->inherited() ? InheritedError() : timeline.WatchGraph(graph, released, gift);
  if (!status.ok()) {
    Leak(std::move(gift->payload), status.ToString());
    delete gift;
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
  return state->inherited() ? 0 : state->Pass(State::Role::kSweep);
}

bool ParkedQueue::Collect() const {
  const std::shared_ptr<State> state = state_;
  return !state->inherited() && state->Collect();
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
