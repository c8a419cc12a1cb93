#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "daemon/core/cases.h"
#include "daemon/core/charges.h"
#include "daemon/core/wait_queue.h"

namespace mb::core {

// Carries each request from the queue to its one answer: charge first, call the driver, and roll
// back if that fails or the caller has gone. It owns the waiters.
class Grants final : public WaitQueue::Outcomes {
 public:
  Grants(World& world, Recorder& recorder, Stock& stock, Reclaimer& reclaimer, Unmanaged& unmanaged,
         Charges& charges, WaitQueue& queue, Casebook& casebook);

  // `request` is valid, and its device and sizes are final.
  void Open(CallId call, Stake& stake, const ChargeRequest& request, Instant arrival);
  // A retry arrived while the first call is open, so the answer goes to the retry.
  void Redirect(Waiter& waiter, CallId call);
  // Answers with `why`, and undoes whatever was charged. This destroys the waiter.
  void Abandon(Waiter& waiter, const absl::Status& why);
  void AbandonAll(const absl::Status& why);
  Waiter* Find(CallId call) const;

  void OnCreated(OrderId order, const absl::Status& result);
  // Takes the requests that wait for the device's driver back into the queue.
  void RecallOrders(DeviceIndex device);
  // Queues the waiters whose jobs have just bound, and returns whether there were any.
  bool Requeue();

  void Grant(Waiter& waiter) override;
  void Refuse(Waiter& waiter) override;

 private:
  // Queues `waiter` for the next min that it must bind, else for its own request.
  void Enqueue(Waiter& waiter);
  Bytes ChooseStep(const Waiter& waiter);
  Bytes SpareForMore(const Waiter& waiter);
  void ChooseSegments(Waiter& waiter);
  void ChooseChunks(Waiter& waiter);
  // Adds an idle segment of `size` to `most` bytes, else a new one of `size`, and returns its size.
  Bytes AddSegment(Waiter& waiter, Bytes size, Bytes most);
  void OnDriverFull(Waiter& waiter, std::string message);
  void Complete(Waiter& waiter);
  // `created` tells whether the driver has, or will have, the segments that it was asked for.
  void RollBack(Waiter& waiter, bool created);
  void Close(Waiter& waiter, Answer answer);

  World& world_;
  Recorder& recorder_;
  Stock& stock_;
  Reclaimer& reclaimer_;
  Unmanaged& unmanaged_;
  Charges& charges_;
  WaitQueue& queue_;
  Casebook& casebook_;
  std::map<CallId, std::unique_ptr<Waiter>> waiters_;
  std::unordered_map<OrderId, Waiter*> orders_;
  std::vector<Waiter*> bound_;  // Between Grant and Requeue, within one event.
};

}  // namespace mb::core
