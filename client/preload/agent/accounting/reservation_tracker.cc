#include "client/preload/agent/accounting/reservation_tracker.h"

#include <algorithm>

#include "client/preload/agent/base/timing.h"

namespace mb::preload {

TrackedBytes& TrackedBytes::operator=(TrackedBytes&& other) noexcept {
  ShrinkTo(Bytes());
  tracker_ = other.tracker_;
  size_ = std::exchange(other.size_, Bytes());
  return *this;
}

void TrackedBytes::ShrinkTo(Bytes size) {
  if (size < size_) tracker_->MakeSlack(std::exchange(size_, size) - size);
}

void TrackedBytes::Absorb(TrackedBytes other) {
  if (other.size_.zero()) return;
  tracker_ = other.tracker_;
  size_ += std::exchange(other.size_, Bytes());
}

TrackedBytes TrackedBytes::Split(Bytes size) {
  TrackedBytes part;
  part.tracker_ = tracker_;
  part.size_ = std::min(size, size_);
  size_ -= part.size_;
  return part;
}

std::optional<RefusalMessage> ReservationTracker::Take(Bytes size, Instant deadline,
                                                       TrackedBytes& tracked, bool driver_refused) {
  // A request past the limit does not wait, since no other process can help, and a framework drops
  // its own cache once it is refused. It still goes to the daemon, which records and explains the
  // refusal.
  const bool exceeds = WouldExceedLimit(size);

  std::unique_lock lock(mutex_);
  // Any request may have to wait, and slack that it kept meanwhile would be out of others' reach.
  if (!slack_.zero() && slack_ < size) {
    lock.unlock();
    ReturnSlack();
    lock.lock();
  }
  const Instant now = clock_.Now();
  run_bytes_ = (now - state_.last_taken < AgentTiming::kRunGap ? run_bytes_ : Bytes()) + size;
  DaemonReservation::GrowResult answer;
  if (size <= slack_) {
    slack_ -= size;
  } else {
    const Bytes preferred = size + StepAhead(size);
    if (waiters_++ == 0) state_.waiting_since = now;
    WakeSoon(now);
    lock.unlock();
    answer = reservation_.Grow(
        size, preferred, exceeds || deadline <= now ? Duration() : deadline - now, driver_refused);
    lock.lock();
    if (--waiters_ == 0) state_.waiting_since = kNever;
    declared_slack_ = answer.granted - size;
    slack_ += declared_slack_;
  }
  if (!answer.refusal) {
    state_.used += size;
    peak_used_ = std::max(peak_used_, state_.used);
    tracked.tracker_ = this;
    tracked.size_ += size;
  }
  last_changed_ = state_.last_taken = clock_.Now();
  WakeSoon(last_changed_);
  return answer.refusal;
}

std::optional<RefusalMessage> ReservationTracker::TakeToRestore(Bytes size, Bytes least,
                                                                Instant deadline,
                                                                TrackedBytes& tracked,
                                                                bool driver_refused) {
  ReturnSlack();
  std::unique_lock lock(mutex_);
  const Instant now = clock_.Now();
  if (waiters_++ == 0) state_.waiting_since = now;
  WakeSoon(now);
  lock.unlock();
  const DaemonReservation::GrowResult answer = reservation_.GrowToRestore(
      size, least, deadline == kNever ? Duration::max() : std::max(deadline - now, Duration()),
      driver_refused);
  lock.lock();
  if (--waiters_ == 0) state_.waiting_since = kNever;
  state_.used += answer.granted;
  tracked.tracker_ = this;
  tracked.size_ += answer.granted;
  state_.last_taken = clock_.Now();
  return answer.refusal;
}

void ReservationTracker::SetSpilled(Bytes spilled) {
  const std::lock_guard lock(mutex_);
  spilled_ = spilled;
}

// A program that climbs fast, as after its cache was emptied, is likely to go as high as before.
Bytes ReservationTracker::StepAhead(Bytes size) const {
  const Bytes run = run_bytes_ - size;
  const Bytes regrowth = peak_used_ - state_.used - size;
  const Bytes usual = std::clamp(Bytes(state_.used.count() / 4), kSmallestStep, kLargestStep);
  return RoundDown(under_pressure_ ? std::min(run, std::max(usual, regrowth))
                                   : std::max(usual, std::min(regrowth, run * 8)),
                   kSegmentUnit);
}

void ReservationTracker::MakeSlack(Bytes size) {
  const std::lock_guard lock(mutex_);
  state_.used -= size;
  slack_ += size;
  run_bytes_ = under_pressure_ ? Bytes() : run_bytes_ - size;
  last_changed_ = clock_.Now();
  WakeSoon(last_changed_);
}

Duration ReservationTracker::ReportInterval() const {
  return under_pressure_ ? AgentTiming::kReportIntervalUnderPressure : AgentTiming::kReportInterval;
}

// Waking a thread for each allocation would cost about as much as the driver's call.
void ReservationTracker::WakeSoon(Instant now) {
  if (next_upkeep_ <= now + ReportInterval()) return;
  next_upkeep_ = now;
  wake_.Signal();
}

bool ReservationTracker::WouldExceedLimit(Bytes size) {
  std::unique_lock lock(mutex_);
  if (size <= slack_ || state_.used + spilled_ + size <= limit_) return false;
  lock.unlock();
  const std::optional<JobUsage> usage = reservation_.GetUsage();  // The limit may have been raised.
  lock.lock();
  if (usage) limit_ = usage->limit;
  return usage && state_.used + spilled_ + size > limit_;
}

JobUsage ReservationTracker::GetUsage() {
  ReportSlack(Bytes::Unlimited());
  const std::optional<JobUsage> usage = reservation_.GetUsage();
  const std::lock_guard lock(mutex_);
  if (!usage)
    return {limit_.zero() ? Bytes::Unlimited() : limit_, others_used_ + state_.used + spilled_,
            Bytes::Unlimited()};
  limit_ = usage->limit;
  others_used_ = usage->used - state_.used - spilled_;
  return *usage;
}

Instant ReservationTracker::RunUpkeep() {
  std::unique_lock lock(mutex_);
  if (frozen_) return kNever;
  const Instant now = clock_.Now();
  const Instant idle_at = last_changed_ + AgentTiming::kReturnSlackAfter;
  const Instant run_ends = state_.last_taken + AgentTiming::kRunGap;
  const bool in_run = now < run_ends;
  Bytes keep = in_run ? std::max(kLargestStep, run_bytes_ * 8) : kLargestStep;
  if (under_pressure_) keep = in_run ? run_bytes_ : Bytes();
  if (now >= idle_at) keep = Bytes();

  if (slack_ <= keep && slack_ == declared_slack_) {
    if (now < last_changed_ + ReportInterval())
      return next_upkeep_ = last_changed_ + ReportInterval();
    return next_upkeep_ = slack_.zero() ? kNever : in_run ? run_ends : idle_at;
  }
  next_upkeep_ = std::max(
      now, last_reported_ + (slack_ > keep ? ReportInterval() : AgentTiming::kReportInterval));
  if (now < next_upkeep_) return next_upkeep_;
  lock.unlock();
  ReportSlack(keep);
  return now;
}

void ReservationTracker::ReturnSlack() { ReportSlack(Bytes()); }

void ReservationTracker::ReportSlack(Bytes keep) {
  const std::lock_guard ordered(report_mutex_);
  std::unique_lock lock(mutex_);
  const Bytes returned = slack_ - keep;
  if (frozen_ || (returned.zero() && slack_ == declared_slack_)) return;
  const Bytes left = declared_slack_ = slack_ -= returned;
  const uint64_t pressure_count = pressure_count_;
  lock.unlock();
  reservation_.Shrink(returned, left);
  lock.lock();
  last_reported_ = clock_.Now();
  // The daemon may have counted these bytes before it made a newer request.
  if (pressure_count == pressure_count_) state_.owed -= returned;
}

void ReservationTracker::SetPressure(Bytes wanted) {
  {
    const std::lock_guard lock(mutex_);
    under_pressure_ = !wanted.zero();
    state_.owed = wanted;
    ++pressure_count_;
  }
  if (!wanted.zero()) ReturnSlack();
}

void ReservationTracker::Freeze() {
  const std::lock_guard lock(mutex_);
  frozen_ = true;
}

ReservationTracker::State ReservationTracker::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

}  // namespace mb::preload
