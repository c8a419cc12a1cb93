#include "client/memory/notice_handler.h"

#include <utility>

#include "client/memory/shared_mappings.h"
#include "client/stream/process_lifetime.h"
#include "common/base/status_macros.h"

namespace mb::memory {
namespace {

// Only the strand's task takes a strong reference, because destroying the handler may detach the
// client, which the posting thread must not wait for.
template <typename Task>
void Post(const connection::Strand& strand, std::weak_ptr<NoticeHandler> handler, Task task) {
  strand.Post([handler = std::move(handler), task = std::move(task)] {
    if (const std::shared_ptr<NoticeHandler> self = handler.lock()) task(*self);
  });
}

}  // namespace

NoticeHandler::NoticeHandler(std::shared_ptr<connection::ClientAttachment> attachment)
    : attachment_(std::move(attachment)),
      idle_memory_(attachment_->attach_response().devices_size()),
      idle_requests_(attachment_->attach_response().devices_size()) {}

NoticeHandler::~NoticeHandler() {
  if (stream_) stream_->Cancel();
}

absl::Status NoticeHandler::Listen() {
  const std::lock_guard lock(stream_mutex_);
  if (!std::exchange(observing_, true)) attachment_->AddObserver(weak_from_this());
  needs_listen_ = true;
  const absl::Status status = SubscribeAndOffer();
  needs_listen_ = !status.ok();
  // A daemon that was only stopped keeps its connection, so no OnReconnected will try again.
  if (absl::IsDeadlineExceeded(status)) {
    Post(report_strand_, weak_from_this(), [](NoticeHandler& self) { self.Recover(); });
  }
  return connection::ReplyLost(status) ? absl::OkStatus() : status;
}

absl::Status NoticeHandler::SubscribeAndOffer() {
  if (!stream_) {
    MB_ASSIGN_OR_RETURN(stream_, attachment_->Subscribe(v1::ListenRequest(), Handlers(), {}));
    offered_ = {};
    (*spill_handler_)(v1::Notice());
  }
  if (const Offer offer{has_idle_ || idle_callback_.installed(), pressure_callback_.installed(),
                        offers_spill_};
      offer != offered_) {
    v1::OfferRequest request;
    request.set_idle(offer.idle);
    request.set_callback(offer.callback);
    request.set_spill(offer.spill);
    MB_RETURN_IF_ERROR(attachment_->Call<v1::OfferResponse>(request, {}).status());
    offered_ = offer;
  }
  return absl::OkStatus();
}

void NoticeHandler::Recover() {
  if (needs_listen_) Listen().IgnoreError();
}

absl::Status NoticeHandler::AddHeap(DeviceIndex device, std::weak_ptr<heap::Reclaimable> heap) {
  idle_memory_.AddHeap(device, std::move(heap));
  if (has_idle_.exchange(true)) {
    Post(idle_strand_, weak_from_this(),
         [device](NoticeHandler& self) { self.WatchIdleMemory(device); });
  }
  return Listen();
}

void NoticeHandler::OfferIdleSoon() {
  if (has_idle_.exchange(true)) return;
  needs_listen_ = true;  // So that an allocation which overtakes the task makes the offer first.
  Post(report_strand_, weak_from_this(), [](NoticeHandler& self) { self.Recover(); });
}

absl::Status NoticeHandler::SetPressureCallback(connection::PressureCallback::Function function) {
  return Install(pressure_callback_, callback_strand_, std::move(function));
}

absl::Status NoticeHandler::SetIdleCallback(connection::PressureCallback::Function function) {
  return Install(idle_callback_, idle_strand_, std::move(function));
}

void NoticeHandler::SetSpillHandler(bool offers, std::function<void(const v1::Notice&)> handler) {
  spill_handler_->function = std::move(handler);
  spill_handler_->installed = true;
  {
    const std::lock_guard lock(stream_mutex_);
    offers_spill_ = offers;
  }
  needs_listen_ = true;
  Post(report_strand_, weak_from_this(), [](NoticeHandler& self) { self.Recover(); });
}

absl::Status NoticeHandler::Install(connection::PressureCallback& callback,
                                    const connection::Strand& strand,
                                    connection::PressureCallback::Function function) {
  if (!function && !callback.installed()) {
    callback.Install(nullptr);  // One that removed itself may still be running.
    return absl::OkStatus();
  }
  if (function) MB_RETURN_IF_ERROR(Listen());
  callback.Install(std::move(function));
  // Withdrawing the offer ends an open request, so a callback that removes itself is answered
  // first. Recover makes up for a failure.
  if (callback.RunsInThisThread()) {
    Post(strand, weak_from_this(), [](NoticeHandler& self) { self.Listen().IgnoreError(); });
  } else if (!stream::ExitGuard::Exiting()) {
    Listen().IgnoreError();
  }
  return absl::OkStatus();
}

connection::StreamHandlers NoticeHandler::Handlers() {
  const auto on_message = [handler = weak_from_this(), devices = idle_requests_.size(),
                           order = attachment_->device_order(), idle = idle_strand_,
                           callback = callback_strand_, spill = spill_handler_,
                           report = report_strand_](const std::string& bytes) {
    v1::Notice notice;
    if (!notice.ParseFromString(bytes)) return true;
    if (notice.has_pressure()) {
      notice.mutable_pressure()->set_device(order->Own(notice.pressure().device()));
    } else if (notice.has_relief()) {
      notice.mutable_relief()->set_device(order->Own(notice.relief().device()));
    }
    const v1::Pressure& pressure = notice.pressure();
    if (notice.has_spill() || notice.has_drop_kept_copies()) {
      (*spill)(notice);
    } else if (notice.has_report_wanted()) {
      Post(report, handler, [](NoticeHandler& self) { self.OnReportWanted(); });
    } else if (notice.has_descriptors_wanted()) {
      Post(report, handler, [wanted = notice.descriptors_wanted()](NoticeHandler& self) {
        for (const uint64_t id : wanted.ids()) {
          HandBackShared(*self.attachment_->connection(), ChargeId{id});
        }
      });
    } else if (notice.has_relief() && notice.relief().device() < devices) {
      Post(idle, handler,
           [notice](NoticeHandler& self) { self.OnRelief(notice.relief().device()); });
    } else if (pressure.kind() == v1::PRESSURE_KIND_IDLE && pressure.device() < devices) {
      Post(idle, handler, [pressure, received = SystemClock().Now()](NoticeHandler& self) {
        self.OnIdlePressure(pressure, received);
      });
    } else if (pressure.kind() == v1::PRESSURE_KIND_CALLBACK && pressure.device() < devices) {
      Post(callback, handler,
           [pressure](NoticeHandler& self) { self.OnCallbackPressure(pressure); });
    } else if (notice.has_pressure()) {
      Post(report, handler, [pressure](NoticeHandler& self) { self.Answer(pressure); });
    }
    return true;
  };
  const auto on_end = [handler = weak_from_this(), idle = idle_strand_](const absl::Status& why) {
    Post(idle, handler, [why](NoticeHandler& self) { self.OnStreamEnd(why); });
  };
  return {on_message, on_end};
}

void NoticeHandler::OnStreamEnd(const absl::Status& why) {
  {
    const std::lock_guard lock(stream_mutex_);
    stream_.reset();
    needs_listen_ = true;
  }
  for (DeviceIndex device = 0; device < idle_requests_.size(); ++device) OnRelief(device);
  if (connection::ReplyLost(why)) Recover();
}

void NoticeHandler::OnIdlePressure(const v1::Pressure& pressure, Instant received) {
  IdleRequest& request = idle_requests_[pressure.device()];
  request.wanted = Bytes(pressure.bytes());
  request.answer_due = received + std::chrono::milliseconds(pressure.answer_ms());
  request.shortfall = Bytes(pressure.shortfall_bytes());
  request.freed_mark = idle_memory_.MarkAfterBegunFrees(pressure.device());
  WatchIdleMemory(pressure.device());
  const Bytes owed =
      request.wanted - idle_memory_.FreedSince(pressure.device(), request.freed_mark);
  if (!owed.zero() && idle_callback_.installed()) {
    request.callback_told = true;
    idle_callback_.Ask(pressure.device(), owed);
    FreeWhatIsOwed(pressure.device());
  }
  Answer(pressure);
}

void NoticeHandler::OnRelief(DeviceIndex device) {
  idle_requests_[device].wanted = Bytes();
  idle_memory_.WatchIdle(device, nullptr);
  if (std::exchange(idle_requests_[device].callback_told, false))
    idle_callback_.Ask(device, Bytes());
}

// Watches before it frees, so that a segment which becomes idle in between is not missed.
void NoticeHandler::WatchIdleMemory(DeviceIndex device) {
  if (idle_requests_[device].wanted.zero()) return;
  idle_memory_.WatchIdle(device, [handler = weak_from_this(), strand = idle_strand_,
                                  wake_posted = idle_requests_[device].wake_posted, device] {
    if (wake_posted->exchange(true)) return;
    Post(strand, handler, [device](NoticeHandler& self) {
      *self.idle_requests_[device].wake_posted = false;
      self.FreeWhatIsOwed(device);
    });
  });
  FreeWhatIsOwed(device);
}

void NoticeHandler::FreeWhatIsOwed(DeviceIndex device) {
  const IdleRequest& request = idle_requests_[device];
  const auto owed = [&] {
    return request.wanted - idle_memory_.FreedSince(device, request.freed_mark);
  };
  if (!owed().zero()) GiveIdle(device, request.wanted, request.freed_mark);
  if (owed().zero()) OnRelief(device);
}

// One strand at a time, or an answer could overtake the memory that the other is giving back.
void NoticeHandler::GiveIdle(DeviceIndex device, Bytes wanted, uint64_t mark) {
  const std::lock_guard lock(giving_mutex_);
  idle_memory_.GiveIdle(device, wanted - idle_memory_.FreedSince(device, mark));
}

void NoticeHandler::OnCallbackPressure(const v1::Pressure& pressure) {
  const DeviceIndex device = pressure.device();
  const Bytes wanted(pressure.bytes());
  const uint64_t mark = idle_memory_.MarkAfterBegunFrees(device);
  pressure_callback_.Ask(device, wanted);
  GiveIdle(device, wanted, mark);
  Answer(pressure);
}

// The daemon passes over a client whose answer does not arrive, so errors need no handling.
void NoticeHandler::Answer(const v1::Pressure& pressure) {
  v1::AnswerPressureRequest request;
  request.set_ask_id(pressure.ask_id());
  attachment_->Call<v1::AnswerPressureResponse>(request, {}).IgnoreError();
}

void NoticeHandler::SetCacheReporter(std::function<void(v1::ClientReport&)> add) {
  Post(report_strand_, weak_from_this(),
       [add = std::move(add)](NoticeHandler& self) { self.cache_reporter_ = add; });
}

void NoticeHandler::OnReportWanted() {
  v1::ReportRequest request;
  *request.mutable_report() = idle_memory_.Report();
  if (cache_reporter_) cache_reporter_(*request.mutable_report());
  if (const auto callback = failure_callback_.Installed()) {
    request.mutable_report()->set_callback_generation(callback->generation);
    request.mutable_report()->set_callback_latched(callback->latched);
  }
  attachment_->Call<v1::ReportResponse>(request, {}).IgnoreError();
}

}  // namespace mb::memory
