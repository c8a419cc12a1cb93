#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "client/connection/callbacks.h"
#include "client/connection/client_attachment.h"
#include "client/connection/strand.h"
#include "client/memory/idle_memory.h"

namespace mb::memory {

// Receives the notices that the daemon streams to one client, and answers them. The daemon may ask
// for idle memory, for a call of the application's pressure callback, for a report, or for the
// descriptors of shared buffers. It asks only for the kinds of memory that this class has offered.
// Threads: any. Idle memory, the application's callback and reports each have a strand, so none of
// them waits for another's callback, nor for a thread that is allocating.
class NoticeHandler final : public connection::ReconnectObserver,
                            public std::enable_shared_from_this<NoticeHandler> {
 public:
  explicit NoticeHandler(std::shared_ptr<connection::ClientAttachment> attachment);
  NoticeHandler(const NoticeHandler&) = delete;
  NoticeHandler& operator=(const NoticeHandler&) = delete;
  ~NoticeHandler() override;

  IdleMemory& idle_memory() { return idle_memory_; }
  connection::FailureCallback& failure_callback() { return failure_callback_; }

  // Opens the stream of notices, unless it is open, and tells the daemon what the client now
  // offers. If the daemon is away, that is no error: this is done when it comes back, and again
  // after every restart.
  absl::Status Listen();
  // Listens again if the stream was lost while the daemon could not be reached.
  void Recover();

  absl::Status AddHeap(DeviceIndex device, std::weak_ptr<heap::Reclaimable> heap);
  // Offers idle memory from now on, without blocking.
  void OfferIdleSoon();
  absl::Status SetPressureCallback(connection::PressureCallback::Function function);
  // `function` gets the bytes that the daemon still wants after the heaps have given what they can.
  // It gets zero when the shortage is over.
  absl::Status SetIdleCallback(connection::PressureCallback::Function function);
  // For that function: when the daemon will stop waiting for it to return, and ask someone else.
  Instant idle_answer_due(DeviceIndex device) const { return idle_requests_[device].answer_due; }
  // All that the waiters lacked at the latest request, of which this client was asked for a part.
  Bytes shortfall(DeviceIndex device) const { return idle_requests_[device].shortfall; }
  // Call it once. `handler` gets Spill and DropKeptCopies notices if the client `offers` that, and
  // an empty notice whenever a new stream has opened. It must not block.
  void SetSpillHandler(bool offers, std::function<void(const v1::Notice&)> handler);
  // `add` puts the figures of the program's own caches into each report. It may block briefly.
  void SetCacheReporter(std::function<void(v1::ClientReport&)> add);

 private:
  // The daemon's latest request for idle memory on a device. It stands until enough has been freed
  // or the daemon sends relief.
  struct IdleRequest {
    Bytes wanted;
    Instant answer_due;
    std::atomic<Bytes> shortfall;  // Any thread may read it.
    uint64_t freed_mark = 0;       // For IdleMemory::FreedSince, from when the request came.
    bool callback_told = false;    // The idle callback knows of it, and must hear of relief.
    // Shared with the heaps, which set it from threads that must not own the NoticeHandler.
    std::shared_ptr<std::atomic<bool>> wake_posted = std::make_shared<std::atomic<bool>>(false);
  };
  struct SpillHandler {
    void operator()(const v1::Notice& notice) const {
      if (installed) function(notice);
    }

    std::function<void(const v1::Notice&)> function;
    std::atomic<bool> installed = false;
  };
  struct Offer {
    bool idle = false;
    bool callback = false;
    bool spill = false;
    bool operator==(const Offer&) const = default;
  };

  absl::Status Install(connection::PressureCallback& callback, const connection::Strand& strand,
                       connection::PressureCallback::Function function);
  // Needs the stream's lock.
  absl::Status SubscribeAndOffer();
  void OnReconnected() override { Recover(); }
  connection::StreamHandlers Handlers();
  void OnStreamEnd(const absl::Status& why);
  void OnIdlePressure(const v1::Pressure& pressure, Instant received);
  void OnCallbackPressure(const v1::Pressure& pressure);
  void OnRelief(DeviceIndex device);
  void OnReportWanted();
  void WatchIdleMemory(DeviceIndex device);
  void FreeWhatIsOwed(DeviceIndex device);
  // Gives what is missing of `wanted`, counting from IdleMemory::freed's `mark`.
  void GiveIdle(DeviceIndex device, Bytes wanted, uint64_t mark);
  void Answer(const v1::Pressure& pressure);

  const std::shared_ptr<connection::ClientAttachment> attachment_;
  IdleMemory idle_memory_;
  connection::FailureCallback failure_callback_;
  connection::PressureCallback pressure_callback_;
  connection::PressureCallback idle_callback_;

  const connection::Strand idle_strand_;
  const connection::Strand callback_strand_;
  const connection::Strand report_strand_;
  std::vector<IdleRequest> idle_requests_;  // By device; only for the idle strand.
  std::mutex giving_mutex_;
  std::function<void(v1::ClientReport&)> cache_reporter_;  // Only for the report strand.

  std::atomic<bool> has_idle_ = false;
  std::atomic<bool> needs_listen_ = false;
  std::mutex stream_mutex_;
  std::shared_ptr<connection::ReplyStream> stream_;
  bool observing_ = false;
  Offer offered_;
  bool offers_spill_ = false;
  // Shared with the stream's thread, and set before the daemon can send anything for it.
  const std::shared_ptr<SpillHandler> spill_handler_ = std::make_shared<SpillHandler>();
};

}  // namespace mb::memory
