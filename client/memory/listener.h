#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "client/connection/attachment.h"
#include "client/connection/callbacks.h"
#include "client/connection/strand.h"
#include "client/memory/holdings.h"

namespace mb::memory {

// Answers the daemon's notices to one client.
// Threads: any. Idle memory, the application's callback and reports each have a strand, so none of
// them waits for another's callback, nor for a thread that is allocating.
class Listener final : public connection::ReturnWatcher,
                       public std::enable_shared_from_this<Listener> {
 public:
  explicit Listener(std::shared_ptr<connection::Attachment> attachment);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener() override;

  Holdings& holdings() { return holdings_; }
  connection::FailureCallback& failure_callback() { return failure_callback_; }

  // Listens, unless it already does, and brings the daemon's idea of our offer up to date. If the
  // daemon is away, that is no error: it happens on its return, and again after every restart.
  absl::Status Listen();
  // Listens again if the stream was lost while the daemon could not be reached.
  void Recover();

  absl::Status AddHeap(DeviceIndex device, std::weak_ptr<heap::Reclaimable> heap);
  // Offers idle memory from now on, without blocking.
  void OfferIdleSoon();
  absl::Status SetPressureCallback(connection::PressureCallback::Function function);
  // `function` gets what is owed after the heaps have paid, and later zero for relief.
  absl::Status SetIdleCallback(connection::PressureCallback::Function function);

 private:
  // What is still owed on a device after a request for idle memory.
  struct Debt {
    Bytes wanted;
    uint64_t freed_mark = 0;
    bool told = false;  // The idle callback knows of it, and must hear of relief.
    // Shared with the heaps, which may ring from a thread that must not own the listener.
    std::shared_ptr<std::atomic<bool>> rung = std::make_shared<std::atomic<bool>>(false);
  };
  struct Offer {
    bool idle = false;
    bool callback = false;
    bool operator==(const Offer&) const = default;
  };

  absl::Status Install(connection::PressureCallback& callback, const connection::Strand& strand,
                       connection::PressureCallback::Function function);
  // Needs the stream's lock.
  absl::Status Announce();
  void OnReturn() override { Recover(); }
  connection::StreamHandlers Handlers();
  void OnStreamEnd(const absl::Status& why);
  void OnIdlePressure(const v1::Pressure& pressure);
  void OnCallbackPressure(const v1::Pressure& pressure);
  void OnRelief(DeviceIndex device);
  void OnReportWanted();
  void Watch(DeviceIndex device);
  void Pay(DeviceIndex device);
  // Gives what is missing of `wanted`, counting from Holdings::freed's `mark`.
  void GiveIdle(DeviceIndex device, Bytes wanted, uint64_t mark);
  void Answer(const v1::Pressure& pressure);

  const std::shared_ptr<connection::Attachment> attachment_;
  Holdings holdings_;
  connection::FailureCallback failure_callback_;
  connection::PressureCallback pressure_callback_;
  connection::PressureCallback idle_callback_;

  const connection::Strand idle_strand_;
  const connection::Strand callback_strand_;
  const connection::Strand report_strand_;
  std::vector<Debt> debts_;  // By device; only for the idle strand.
  std::mutex giving_mutex_;

  std::atomic<bool> has_idle_ = false;
  std::atomic<bool> lost_ = false;
  std::mutex stream_mutex_;
  std::shared_ptr<connection::Stream> stream_;
  bool watching_ = false;
  Offer offered_;
};

}  // namespace mb::memory
