#include "client/preload/agent/daemon/refusal_reporter.h"

#include "client/preload/agent/base/timing.h"

namespace mb::preload {
namespace {

bool IsRetry(Bytes size, Bytes refused) { return size <= refused && size * 2 > refused; }

}  // namespace

void RefusalReporter::OnRefused(Bytes size, const RefusalMessage& refusal, Instant now) {
  const std::lock_guard lock(mutex_);
  if (pending_ && !IsRetry(size, pending_->size)) PrintPending();
  const bool again = pending_ && pending_->size == size;
  pending_ = Notice{size, refusal.message, now};
  if (again || refusal.final) PrintPending();
}

void RefusalReporter::OnGranted(Bytes size) {
  const std::lock_guard lock(mutex_);
  if (pending_ && IsRetry(size, pending_->size)) pending_.reset();
}

Instant RefusalReporter::Flush(Instant now) {
  const std::lock_guard lock(mutex_);
  if (pending_ && now >= pending_->at + AgentTiming::kRefusalGrace) PrintPending();
  return pending_ ? pending_->at + AgentTiming::kRefusalGrace : kNever;
}

void RefusalReporter::PrintPending() {
  if (!last_printed_ || last_printed_->size != pending_->size ||
      pending_->at >= last_printed_->at + AgentTiming::kRefusalRepeat) {
    print_(pending_->text);
    last_printed_ = pending_;
  }
  pending_.reset();
}

}  // namespace mb::preload
