#include "client/preload/agent/watcher.h"

#include <algorithm>
#include <utility>

#include "client/preload/agent/log.h"
#include "client/preload/agent/now.h"

namespace mb::preload {
namespace {

constexpr Duration kPoll = std::chrono::milliseconds(2);
// A reading takes the GIL, so a program that is at work or has nothing cached is read less often.
constexpr Duration kSlowPoll = std::chrono::milliseconds(25);
// The cache of a process that has waited this long is emptied unread.
constexpr Duration kStuck = std::chrono::milliseconds(700);
constexpr Duration kLately = std::chrono::seconds(10);
constexpr Duration kLeavingPatience = std::chrono::milliseconds(250);

thread_local bool is_watcher = false;

}  // namespace

Watcher::Watcher(const Cuda& cuda, Broker& broker, Cache& cache, Gate& calm, Gate& running)
    : cuda_(cuda),
      broker_(broker),
      cache_(cache),
      calm_(calm),
      running_(running),
      watches_(broker.device_count()) {}

bool Watcher::IsThisThread() { return is_watcher; }

void Watcher::Ask(CUdevice device) {
  if (!cache_.Exists()) return;
  ++watches_[device].asks;
  last_asked_ = Now();
  std::call_once(started_, [this] {
    StartRounds("membroker-cache", bell_, running_, [this] { return Round(); });
  });
  bell_.Ring();
}

void Watcher::EmptyForGood() {
  if (last_asked_.load() < Now() - kLately) return;
  leaving_ = true;
  bell_.Ring();
  left_.SleepUntil(Now() + kLeavingPatience);
}

Instant Watcher::Round() {
  is_watcher = true;
  if (leaving_.exchange(false)) {
    for (CUdevice device = 0; device < broker_.device_count(); ++device) {
      EmptyUnread(device, "as the program ends");
    }
    left_.Ring();
  }
  Instant next = kNever;
  for (CUdevice device = 0; device < broker_.device_count(); ++device) {
    Watch& watch = watches_[device];
    const uint64_t asks = watch.asks;
    const Account::State account = broker_.account(device).state();
    if (account.owed.zero() || Visit(device, account)) watch.answered = asks;
    if (!account.owed.zero()) next = Now() + kPoll;
  }
  return next;
}

// PyTorch holds its allocator's lock while it waits for the driver, and a reading would wait for
// that lock with the GIL held. Emptying lets go of the GIL, and helps if another library waits.
bool Watcher::Visit(CUdevice device, const Account::State& account) {
  Watch& watch = watches_[device];
  const Instant now = Now();
  const bool waiting = account.waiting_since != kNever;
  if (waiting && now - account.waiting_since >= kStuck &&
      std::exchange(watch.emptied_during, account.waiting_since) != account.waiting_since) {
    EmptyUnread(device, "during a wait");
  }
  bool answered = true;
  if (waiting || now - account.last_taken < kPoll ||
      !InContext(device, [&] { answered = Look(device); })) {
    watch.idleness.OnBusy();
    watch.barren = false;
  }
  return answered;
}

// Without a current context, the CUDA runtime would make one on device 0.
bool Watcher::InContext(CUdevice device, const std::function<void()>& work) {
  const Gate::Pass pass(calm_);
  if (!pass) return false;
  CUcontext context = cuda_.PrimaryContext(device);
  if (context == nullptr ? cache_.NeedsContext() : cuda_.CtxPushCurrent(context) != CUDA_SUCCESS) {
    return false;
  }
  work();
  if (context != nullptr) cuda_.CtxPopCurrent(&context);
  return true;
}

void Watcher::EmptyUnread(CUdevice device, const char* when) {
  InContext(device, [&] {
    Debug("emptying %s %s", cache_.name(), when);
    cache_.Empty(device);
    broker_.account(device).ReturnSlack();
  });
}

// The program's last frees come when the device has finished, and would queue behind an emptying
// that began sooner. So a burst counts as over only once the default stream is idle.
bool Watcher::Look(CUdevice device) {
  Watch& watch = watches_[device];
  const bool busy = cuda_.StreamQuery(nullptr) == CUDA_ERROR_NOT_READY;
  if (busy) {
    watch.idleness.OnBusy();
    watch.barren = false;
  }
  const bool asked = watch.answered != watch.asks;
  if ((busy || (watch.barren && !asked)) && Now() - watch.last_read < kSlowPoll) return true;

  const std::optional<Reading> reading = cache_.Read(device);
  watch.last_read = Now();
  watch.barren = !reading || watch.idleness.IsBarren(*reading);
  if (!reading) return true;
  const Idleness::Verdict verdict = watch.idleness.Judge(*reading, busy, watch.last_read);
  if (verdict == Idleness::Verdict::kEmpty) {
    Debug("emptying %s: %d of %d MiB in use", cache_.name(), reading->used.count() >> 20,
          reading->reserved.count() >> 20);
    Empty(device);
  }
  return verdict != Idleness::Verdict::kUndecided;
}

void Watcher::Empty(CUdevice device) {
  const Instant began = Now();
  cache_.Empty(device);
  Account& account = broker_.account(device);
  account.ReturnSlack();
  Debug("emptied in %d us; the process holds %d MiB", (Now() - began).count() / 1000,
        account.state().used.count() >> 20);
  // A program that was held up by the emptying may now be waiting inside its allocator.
  const Account::State state = account.state();
  if (state.waiting_since != kNever || state.last_taken > began) return;
  if (const std::optional<Reading> after = cache_.Read(device)) {
    watches_[device].idleness.OnEmptied(*after, Now());
  }
}

}  // namespace mb::preload
