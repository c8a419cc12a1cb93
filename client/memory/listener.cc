#include "client/memory/listener.h"

#include <utility>

#include "client/memory/shared_mappings.h"
#include "client/stream/process.h"
#include "common/base/status_macros.h"

namespace mb::memory {
namespace {

// Only a strand ever owns the listener on its behalf, because ending it may detach the client.
template <typename Task>
void Post(const connection::Strand& strand, std::weak_ptr<Listener> listener, Task task) {
  strand.Post([listener = std::move(listener), task = std::move(task)] {
    if (const std::shared_ptr<Listener> self = listener.lock()) task(*self);
  });
}

}  // namespace

Listener::Listener(std::shared_ptr<connection::Attachment> attachment)
    : attachment_(std::move(attachment)),
      holdings_(attachment_->facts().devices_size()),
      debts_(attachment_->facts().devices_size()) {}

Listener::~Listener() {
  if (stream_) stream_->Cancel();
}

absl::Status Listener::Listen() {
  const std::lock_guard lock(stream_mutex_);
  if (!std::exchange(watching_, true)) attachment_->Watch(weak_from_this());
  lost_ = true;
  const absl::Status status = Announce();
  lost_ = !status.ok();
  // A daemon that was only stopped makes no return.
  if (absl::IsDeadlineExceeded(status)) {
    Post(report_strand_, weak_from_this(), [](Listener& self) { self.Recover(); });
  }
  return connection::ReplyLost(status) ? absl::OkStatus() : status;
}

absl::Status Listener::Announce() {
  if (!stream_) {
    MB_ASSIGN_OR_RETURN(stream_, attachment_->Subscribe(v1::ListenRequest(), Handlers(), {}));
    offered_ = {};
  }
  if (const Offer offer{has_idle_ || idle_callback_.installed(), pressure_callback_.installed()};
      offer != offered_) {
    v1::OfferRequest request;
    request.set_idle(offer.idle);
    request.set_callback(offer.callback);
    MB_RETURN_IF_ERROR(attachment_->Call<v1::OfferResponse>(request, {}).status());
    offered_ = offer;
  }
  return absl::OkStatus();
}

void Listener::Recover() {
  if (lost_) Listen().IgnoreError();
}

absl::Status Listener::AddHeap(DeviceIndex device, std::weak_ptr<heap::Reclaimable> heap) {
  holdings_.AddHeap(device, std::move(heap));
  if (has_idle_.exchange(true)) {
    Post(idle_strand_, weak_from_this(), [device](Listener& self) { self.Watch(device); });
  }
  return Listen();
}

void Listener::OfferIdleSoon() {
  if (has_idle_.exchange(true)) return;
  lost_ = true;  // So that an allocation which overtakes the task makes the offer first.
  Post(report_strand_, weak_from_this(), [](Listener& self) { self.Recover(); });
}

absl::Status Listener::SetPressureCallback(connection::PressureCallback::Function function) {
  return Install(pressure_callback_, callback_strand_, std::move(function));
}

absl::Status Listener::SetIdleCallback(connection::PressureCallback::Function function) {
  return Install(idle_callback_, idle_strand_, std::move(function));
}

absl::Status Listener::Install(connection::PressureCallback& callback,
                               const connection::Strand& strand,
                               connection::PressureCallback::Function function) {
  if (!function && !callback.installed()) {
    callback.Install(nullptr);  // One that removed itself may still be running.
    return absl::OkStatus();
  }
  if (function) MB_RETURN_IF_ERROR(Listen());
  callback.Install(std::move(function));
  // Withdrawing the offer ends an open ask, so a callback that removes itself is answered first.
  // Recover makes up for a failure.
  if (callback.RunsInThisThread()) {
    Post(strand, weak_from_this(), [](Listener& self) { self.Listen().IgnoreError(); });
  } else if (!stream::ExitGuard::Exiting()) {
    Listen().IgnoreError();
  }
  return absl::OkStatus();
}

connection::StreamHandlers Listener::Handlers() {
  const auto on_message = [listener = weak_from_this(), devices = debts_.size(),
                           order = attachment_->device_order(), idle = idle_strand_,
                           callback = callback_strand_,
                           report = report_strand_](const std::string& bytes) {
    v1::Notice notice;
    if (!notice.ParseFromString(bytes)) return true;
    if (notice.has_pressure()) {
      notice.mutable_pressure()->set_device(order->Own(notice.pressure().device()));
    } else if (notice.has_relief()) {
      notice.mutable_relief()->set_device(order->Own(notice.relief().device()));
    }
    const v1::Pressure& pressure = notice.pressure();
    if (notice.has_report_wanted()) {
      Post(report, listener, [](Listener& self) { self.OnReportWanted(); });
    } else if (notice.has_descriptors_wanted()) {
      Post(report, listener, [wanted = notice.descriptors_wanted()](Listener& self) {
        for (const uint64_t id : wanted.ids()) {
          HandBackShared(*self.attachment_->connection(), ChargeId{id});
        }
      });
    } else if (notice.has_relief() && notice.relief().device() < devices) {
      Post(idle, listener, [notice](Listener& self) { self.OnRelief(notice.relief().device()); });
    } else if (pressure.kind() == v1::PRESSURE_KIND_IDLE && pressure.device() < devices) {
      Post(idle, listener, [pressure](Listener& self) { self.OnIdlePressure(pressure); });
    } else if (pressure.kind() == v1::PRESSURE_KIND_CALLBACK && pressure.device() < devices) {
      Post(callback, listener, [pressure](Listener& self) { self.OnCallbackPressure(pressure); });
    } else if (notice.has_pressure()) {
      Post(report, listener, [pressure](Listener& self) { self.Answer(pressure); });
    }
    return true;
  };
  const auto on_end = [listener = weak_from_this(), idle = idle_strand_](const absl::Status& why) {
    Post(idle, listener, [why](Listener& self) { self.OnStreamEnd(why); });
  };
  return {on_message, on_end};
}

void Listener::OnStreamEnd(const absl::Status& why) {
  {
    const std::lock_guard lock(stream_mutex_);
    stream_.reset();
    lost_ = true;
  }
  for (DeviceIndex device = 0; device < debts_.size(); ++device) OnRelief(device);
  if (connection::ReplyLost(why)) Recover();
}

void Listener::OnIdlePressure(const v1::Pressure& pressure) {
  Debt& debt = debts_[pressure.device()];
  debt.wanted = Bytes(pressure.bytes());
  debt.freed_mark = holdings_.freed(pressure.device());
  Watch(pressure.device());
  const Bytes owed = debt.wanted - holdings_.FreedSince(pressure.device(), debt.freed_mark);
  if (!owed.zero() && idle_callback_.installed()) {
    debt.told = true;
    idle_callback_.Ask(pressure.device(), owed);
    Pay(pressure.device());
  }
  Answer(pressure);
}

void Listener::OnRelief(DeviceIndex device) {
  debts_[device].wanted = Bytes();
  holdings_.WatchIdle(device, nullptr);
  if (std::exchange(debts_[device].told, false)) idle_callback_.Ask(device, Bytes());
}

// Watches before it pays, so that a segment which becomes idle in between is not missed.
void Listener::Watch(DeviceIndex device) {
  if (debts_[device].wanted.zero()) return;
  holdings_.WatchIdle(device, [listener = weak_from_this(), strand = idle_strand_,
                               rung = debts_[device].rung, device] {
    if (rung->exchange(true)) return;
    Post(strand, listener, [device](Listener& self) {
      *self.debts_[device].rung = false;
      self.Pay(device);
    });
  });
  Pay(device);
}

void Listener::Pay(DeviceIndex device) {
  const Debt& debt = debts_[device];
  const auto owed = [&] { return debt.wanted - holdings_.FreedSince(device, debt.freed_mark); };
  if (!owed().zero()) GiveIdle(device, debt.wanted, debt.freed_mark);
  if (owed().zero()) OnRelief(device);
}

// One strand at a time, or an answer could overtake the memory that the other is giving back.
void Listener::GiveIdle(DeviceIndex device, Bytes wanted, uint64_t mark) {
  const std::lock_guard lock(giving_mutex_);
  holdings_.GiveIdle(device, wanted - holdings_.FreedSince(device, mark));
}

void Listener::OnCallbackPressure(const v1::Pressure& pressure) {
  const DeviceIndex device = pressure.device();
  const Bytes wanted(pressure.bytes());
  const uint64_t mark = holdings_.freed(device);
  pressure_callback_.Ask(device, wanted);
  GiveIdle(device, wanted, mark);
  Answer(pressure);
}

// The daemon passes over a client whose answer does not arrive, so errors need no handling.
void Listener::Answer(const v1::Pressure& pressure) {
  v1::AnswerPressureRequest request;
  request.set_ask_id(pressure.ask_id());
  attachment_->Call<v1::AnswerPressureResponse>(request, {}).IgnoreError();
}

void Listener::OnReportWanted() {
  v1::ReportRequest request;
  *request.mutable_report() = holdings_.Report();
  if (const auto callback = failure_callback_.Installed()) {
    request.mutable_report()->set_callback_generation(callback->generation);
    request.mutable_report()->set_callback_latched(callback->latched);
  }
  attachment_->Call<v1::ReportResponse>(request, {}).IgnoreError();
}

}  // namespace mb::memory
