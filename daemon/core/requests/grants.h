#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "daemon/core/admission/wait_queue.h"
#include "daemon/core/explain/diagnosis.h"
#include "daemon/core/requests/charges.h"

namespace mb::core {

// Carries each request for memory from the wait queue to its one answer. When the queue admits a
// request, Grants chooses its segments, charges for them, and then calls the driver. It rolls the
// charge back if the driver fails or the caller has gone.
// Ownership: owns the waiters.
class Grants final : public WaitQueue::Outcomes {
 public:
  Grants(CoreState& state, EventRecorder& recorder, SegmentCache& segment_cache,
         Reclaimer& reclaimer, UnmanagedMemory& unmanaged, Charges& charges, WaitQueue& queue,
         RefusalHistory& refusal_history);

  // Queues a new request. `request` is valid, and its device and sizes are final.
  void Open(CallId call, ClientDeviceState& client_device, const ChargeRequest& request,
            Instant arrival);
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
  // Queues `waiter` for the next job's min that it must bind, or else for its own request.
  void Enqueue(Waiter& waiter);
  void EnqueueBeforeContext(Waiter& waiter);
  void EnqueueInAllotment(Waiter& waiter, Domain& allotted);
  void EnqueueForContext(Waiter& waiter);
  // These decide how much is granted: at least what is needed, and what is preferred if there is
  // room to spare. ChooseStep() is for a reservation.
  Bytes ChooseStep(const Waiter& waiter);
  Bytes SpareForMore(const Waiter& waiter);
  void ChooseSegments(Waiter& waiter);
  void ChooseChunks(Waiter& waiter);
  // Adds an idle segment of `size` to `most` bytes, else a new one of `size`, and returns its size.
  Bytes AddSegment(Waiter& waiter, Bytes size, Bytes most);
  void OnDriverFull(Waiter& waiter, std::string message);
  void Complete(Waiter& waiter);
  // Keeps the client's turn and working set in step with a reservation that has grown.
  void OnReserved(const Waiter& waiter, Bytes added);
  // `created` tells whether the driver has, or will have, the segments that it was asked for.
  void RollBack(Waiter& waiter, bool created);
  void Close(Waiter& waiter, Answer answer);
  // Does nothing if the request has not had to wait.
  void RecordEndOfWait(EventKind kind, const Waiter& waiter);

  CoreState& state_;
  EventRecorder& recorder_;
  SegmentCache& segment_cache_;
  Reclaimer& reclaimer_;
  UnmanagedMemory& unmanaged_;
  Charges& charges_;
  WaitQueue& queue_;
  RefusalHistory& refusal_history_;
  std::map<CallId, std::unique_ptr<Waiter>> waiters_;
  std::unordered_map<OrderId, Waiter*> orders_;
  std::vector<Waiter*> bound_;  // Between Grant and Requeue, within one event.
};

}  // namespace mb::core
