#include "client/connection/failure_subscription.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/connection/interrupt.h"

namespace mb::connection {
namespace {

// What the stream thread shares with the reader. That thread must not own the attachment.
struct Inbox {
  // Returns whether there is room for another message.
  bool Put(const std::string& bytes) {
    v1::WatchFailuresResponse message;
    const bool parsed = message.ParseFromString(bytes);
    const std::lock_guard lock(mutex);
    lost += parsed ? message.lost() : 1;
    if (!parsed || !message.has_event() || !end.ok()) return true;
    records.push_back({FromWire(message.event()), std::exchange(lost, 0)});
    changed.notify_all();
    return false;
  }

  void End(absl::Status why) {
    const std::lock_guard lock(mutex);
    end.Update(std::move(why));
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<FailureSubscription::Delivery> records;  // A stream pauses after each.
  uint64_t lost = 0;                                  // Since the last of those.
  absl::Status end;
  std::shared_ptr<ReplyStream> stream;
  uint64_t streams = 0;      // The number of the latest.
  bool stream_open = false;  // It has not ended.
};

absl::Status SubscriptionEnded(const absl::Status& why) {
  return {why.code(),
          absl::StrCat("the subscription has ended (", why.message(), "); open a new one")};
}

}  // namespace

class FailureSubscription::Feed final : public ReconnectObserver,
                                        public std::enable_shared_from_this<Feed> {
 public:
  explicit Feed(std::shared_ptr<ClientAttachment> attachment)
      : attachment_(std::move(attachment)) {}

  Inbox& inbox() const { return *inbox_; }

  // One call at a time.
  absl::Status Open(const RetryPolicy& policy) {
    std::unique_lock lock(inbox_->mutex);
    const uint64_t number = ++inbox_->streams;
    inbox_->stream_open = true;
    lock.unlock();
    const absl::StatusOr<std::shared_ptr<ReplyStream>> stream =
        attachment_->Subscribe(v1::WatchFailuresRequest(), Handlers(number), policy);
    lock.lock();
    if (!stream.ok()) {
      inbox_->stream_open = false;
      return stream.status();
    }
    inbox_->stream = *stream;
    const bool cancelled = !inbox_->end.ok();
    // The reader may have taken this stream's first record, and resumed the stream before it.
    const bool emptied = number > 1 && inbox_->records.empty();
    lock.unlock();
    if (cancelled) (*stream)->Cancel();
    if (emptied) (*stream)->Resume();
    return absl::OkStatus();
  }

  void OnReconnected() override { RenewSoon(strand_, weak_from_this()); }

 private:
  static void RenewSoon(const Strand& strand, std::weak_ptr<Feed> feed) {
    strand.Post([feed = std::move(feed)] {
      if (const std::shared_ptr<Feed> self = feed.lock()) self->Renew();
    });
  }

  StreamHandlers Handlers(uint64_t number) {
    const auto on_end = [inbox = inbox_, number, strand = strand_,
                         feed = weak_from_this()](const absl::Status& why) {
      std::unique_lock lock(inbox->mutex);
      if (inbox->streams != number) return;
      inbox->stream_open = false;
      lock.unlock();
      ReplyLost(why) ? RenewSoon(strand, feed) : inbox->End(SubscriptionEnded(why));
    };
    return {[inbox = inbox_](const std::string& bytes) { return inbox->Put(bytes); }, on_end};
  }

  // A stream that waits for the reader does not notice its own end, so it is replaced in any case.
  void Renew() {
    std::unique_lock lock(inbox_->mutex);
    if (!inbox_->end.ok() || !inbox_->stream || (inbox_->stream_open && inbox_->records.empty()))
      return;
    ++inbox_->streams;
    const std::shared_ptr<ReplyStream> former = inbox_->stream;
    lock.unlock();
    former->Cancel();
    const absl::Status status = Open(RetryPolicy());
    if (absl::IsDeadlineExceeded(status)) return OnReconnected();
    if (!status.ok() && !ReplyLost(status)) inbox_->End(SubscriptionEnded(status));
  }

  const std::shared_ptr<ClientAttachment> attachment_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  const Strand strand_;
};

absl::StatusOr<std::unique_ptr<FailureSubscription>> FailureSubscription::Open(
    const std::shared_ptr<ClientAttachment>& attachment) {
  const auto feed = std::make_shared<Feed>(attachment);
  attachment->AddObserver(feed);
  MB_RETURN_IF_ERROR(feed->Open(RetryPolicy::Default()));
  return std::unique_ptr<FailureSubscription>(new FailureSubscription(feed));
}

absl::StatusOr<FailureSubscription::Delivery> FailureSubscription::Next(Duration wait) {
  Inbox& inbox = feed_->inbox();
  std::unique_lock lock(inbox.mutex);
  const Interruptible waiting;
  MB_RETURN_IF_ERROR(AwaitOrInterrupt(inbox.changed, lock, After(SystemClock().Now(), wait),
                                      [&] { return !inbox.records.empty() || !inbox.end.ok(); }));
  if (inbox.records.empty()) {
    if (!inbox.end.ok()) return inbox.end;
    return Delivery{.lost = std::exchange(inbox.lost, 0)};
  }
  Delivery delivery = std::move(inbox.records.front());
  inbox.records.pop_front();
  const std::shared_ptr<ReplyStream> paused = inbox.records.empty() ? inbox.stream : nullptr;
  lock.unlock();
  if (paused) paused->Resume();
  return delivery;
}

void FailureSubscription::Cancel() {
  Inbox& inbox = feed_->inbox();
  inbox.End(absl::FailedPreconditionError("the subscription was cancelled"));
  std::unique_lock lock(inbox.mutex);
  inbox.records.clear();
  const std::shared_ptr<ReplyStream> stream = inbox.stream;
  lock.unlock();
  stream->Cancel();
}

}  // namespace mb::connection
