#include "client/preload/agent/account.h"

#include <algorithm>

namespace mb::preload {
namespace {

// The least time between two reports, which is what turns a run of frees into few calls.
constexpr Duration kPace = std::chrono::milliseconds(20);
constexpr Duration kPressedPace = std::chrono::milliseconds(2);
// A longer pause ends a run of allocations.
constexpr Duration kRunGap = std::chrono::milliseconds(50);

}  // namespace

Charge& Charge::operator=(Charge&& other) noexcept {
  ShrinkTo(Bytes());
  account_ = other.account_;
  size_ = std::exchange(other.size_, Bytes());
  return *this;
}

void Charge::ShrinkTo(Bytes size) {
  if (size < size_) account_->Give(std::exchange(size_, size) - size);
}

void Charge::Absorb(Charge other) {
  if (other.size_.zero()) return;
  account_ = other.account_;
  size_ += std::exchange(other.size_, Bytes());
}

std::optional<Refusal> Account::Take(Bytes size, Instant deadline, Charge& charge,
                                     bool driver_refused) {
  // Then there is nobody to wait for, and a framework drops its own cache once it is refused. The
  // request still goes to the daemon, which records and explains the refusal.
  const bool exceeds = Exceeds(size);

  std::unique_lock lock(mutex_);
  // Any request may have to wait, and slack that it kept meanwhile would be out of others' reach.
  if (!slack_.zero() && slack_ < size) {
    lock.unlock();
    ReturnSlack();
    lock.lock();
  }
  const Instant now = clock_.Now();
  run_ = (now - state_.last_taken < kRunGap ? run_ : Bytes()) + size;
  Ledger::Answer answer;
  if (size <= slack_) {
    slack_ -= size;
  } else {
    const Bytes preferred = size + StepAhead(size);
    if (waiters_++ == 0) state_.waiting_since = now;
    WakeSoon(now);
    lock.unlock();
    answer = ledger_.Grow(size, preferred, exceeds || deadline <= now ? Duration() : deadline - now,
                          driver_refused);
    lock.lock();
    if (--waiters_ == 0) state_.waiting_since = kNever;
    declared_ = answer.granted - size;
    slack_ += declared_;
  }
  if (!answer.refusal) {
    state_.used += size;
    high_ = std::max(high_, state_.used);
    charge.account_ = this;
    charge.size_ += size;
  }
  last_changed_ = state_.last_taken = clock_.Now();
  WakeSoon(last_changed_);
  return answer.refusal;
}

// A program that climbs fast, as after its cache was emptied, is likely to go as high as before.
Bytes Account::StepAhead(Bytes size) const {
  const Bytes run = run_ - size;
  const Bytes regrowth = high_ - state_.used - size;
  const Bytes usual = std::clamp(Bytes(state_.used.count() / 4), kSmallestStep, kLargestStep);
  return RoundDown(pressed_ ? std::min(run, std::max(usual, regrowth))
                            : std::max(usual, std::min(regrowth, run * 8)),
                   kSegmentUnit);
}

void Account::Give(Bytes size) {
  const std::lock_guard lock(mutex_);
  state_.used -= size;
  slack_ += size;
  run_ = pressed_ ? Bytes() : run_ - size;
  last_changed_ = clock_.Now();
  WakeSoon(last_changed_);
}

Duration Account::Pace() const { return pressed_ ? kPressedPace : kPace; }

// Waking a thread for each allocation would cost about as much as the driver's call.
void Account::WakeSoon(Instant now) {
  if (next_tend_ <= now + Pace()) return;
  next_tend_ = now;
  bell_.Ring();
}

bool Account::Exceeds(Bytes size) {
  std::unique_lock lock(mutex_);
  if (size <= slack_ || state_.used + size <= limit_) return false;
  lock.unlock();
  const std::optional<Usage> usage = ledger_.GetUsage();  // The limit may have been raised.
  lock.lock();
  if (usage) limit_ = usage->limit;
  return usage && state_.used + size > limit_;
}

Usage Account::GetUsage() {
  Report(Bytes::Unlimited());
  const std::optional<Usage> usage = ledger_.GetUsage();
  const std::lock_guard lock(mutex_);
  if (!usage) return {limit_.zero() ? Bytes::Unlimited() : limit_, state_.used};
  limit_ = usage->limit;
  return *usage;
}

Instant Account::Tend() {
  std::unique_lock lock(mutex_);
  if (frozen_) return kNever;
  const Instant now = clock_.Now();
  const Instant idle_at = last_changed_ + kIdle;
  const Instant run_ends = state_.last_taken + kRunGap;
  const bool in_run = now < run_ends;
  Bytes keep = in_run ? std::max(kLargestStep, run_ * 8) : kLargestStep;
  if (pressed_) keep = in_run ? run_ : Bytes();
  if (now >= idle_at) keep = Bytes();

  if (slack_ <= keep && slack_ == declared_) {
    if (now < last_changed_ + Pace()) return next_tend_ = last_changed_ + Pace();
    return next_tend_ = slack_.zero() ? kNever : in_run ? run_ends : idle_at;
  }
  next_tend_ = std::max(now, last_reported_ + (slack_ > keep ? Pace() : kPace));
  if (now < next_tend_) return next_tend_;
  lock.unlock();
  Report(keep);
  return now;
}

void Account::ReturnSlack() { Report(Bytes()); }

void Account::Report(Bytes keep) {
  const std::lock_guard ordered(report_mutex_);
  std::unique_lock lock(mutex_);
  const Bytes returned = slack_ - keep;
  if (frozen_ || (returned.zero() && slack_ == declared_)) return;
  const Bytes left = declared_ = slack_ -= returned;
  const uint64_t asks = asks_;
  lock.unlock();
  ledger_.Shrink(returned, left);
  lock.lock();
  last_reported_ = clock_.Now();
  // The daemon may have counted these bytes before it made a newer ask.
  if (asks == asks_) state_.owed -= returned;
}

void Account::Press(Bytes wanted) {
  {
    const std::lock_guard lock(mutex_);
    pressed_ = !wanted.zero();
    state_.owed = wanted;
    ++asks_;
  }
  if (!wanted.zero()) ReturnSlack();
}

void Account::Freeze() {
  const std::lock_guard lock(mutex_);
  frozen_ = true;
}

Account::State Account::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

}  // namespace mb::preload
