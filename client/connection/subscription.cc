#include "client/connection/subscription.h"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/connection/interrupt.h"

namespace mb::connection {

struct Subscription::Inbox {
  // Returns whether there is room for another message.
  bool Put(const std::string& bytes) {
    v1::WatchFailuresResponse message;
    const bool parsed = message.ParseFromString(bytes);
    const std::lock_guard lock(mutex);
    delivery.lost += parsed ? message.lost() : 1;
    if (!parsed || !message.has_event() || !end.ok()) return true;
    delivery.event = FromWire(message.event());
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
  Delivery delivery;
  absl::Status end;
};

Subscription::Subscription(std::shared_ptr<Attachment> attachment)
    : attachment_(std::move(attachment)), inbox_(std::make_shared<Inbox>()) {}

absl::StatusOr<std::unique_ptr<Subscription>> Subscription::Open(
    std::shared_ptr<Attachment> attachment) {
  std::unique_ptr<Subscription> self(new Subscription(std::move(attachment)));
  v1::WatchFailuresRequest request;
  request.set_client_id(self->attachment_->facts().client_id());
  const std::shared_ptr<Inbox> inbox = self->inbox_;
  const StreamHandlers handlers{
      .on_message = [inbox](const std::string& bytes) { return inbox->Put(bytes); },
      .on_end =
          [inbox](const absl::Status& why) {
            inbox->End({why.code(), absl::StrCat("the subscription has ended (", why.message(),
                                                 "); open a new one")});
          }};
  MB_ASSIGN_OR_RETURN(self->stream_, self->attachment_->connection()->Subscribe(request, handlers));
  return self;
}

absl::StatusOr<Subscription::Delivery> Subscription::Next(Duration wait) {
  std::unique_lock lock(inbox_->mutex);
  const Interruptible waiting;
  MB_RETURN_IF_ERROR(AwaitOrInterrupt(inbox_->changed, lock, After(SystemClock().Now(), wait),
                                      [&] { return inbox_->delivery.event || !inbox_->end.ok(); }));
  if (!inbox_->delivery.event && !inbox_->end.ok()) return inbox_->end;
  Delivery delivery = std::exchange(inbox_->delivery, {});
  lock.unlock();
  if (delivery.event) stream_->Resume();
  return delivery;
}

void Subscription::Cancel() {
  inbox_->End(absl::FailedPreconditionError("the subscription was cancelled"));
  {
    const std::lock_guard lock(inbox_->mutex);
    inbox_->delivery = {};
  }
  if (stream_) stream_->Cancel();
}

}  // namespace mb::connection
