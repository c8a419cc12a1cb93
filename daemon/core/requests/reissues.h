#pragma once

#include <map>
#include <vector>

#include "daemon/core/requests/clients.h"

namespace mb::core {

// Answers calls that ask again for charges which exist already: retries, and Reissue. If a segment
// is from before a restart, its client can no longer open the old memory. So the segment first gets
// new memory, under the charge that it has.
class Reissues {
 public:
  Reissues(CoreState& state, SegmentCache& segment_cache, Clients& clients)
      : state_(state), segment_cache_(segment_cache), clients_(clients) {}

  // Answers `call` with a Grant of `ids`, which are charges of `client` on one device. `added` is
  // as in Grant.
  void Repeat(CallId call, Client& client, std::vector<ChargeId> ids, Bytes added);
  // The same for a list that the client sent, which it checks first. It answers `call` unless it
  // returns an error.
  absl::Status Reissue(CallId call, Client& client, const std::vector<ChargeId>& ids);

  // Returns false if the order is not one that this object made.
  bool OnCreated(OrderId order, const absl::Status& result);
  void AbandonAll(const absl::Status& why);
  // Answers the calls that wait for a device which has become unhealthy.
  void AbandonOn(DeviceIndex device);

 private:
  struct Pending {
    CallId call{};
    Caller caller;
    std::vector<ChargeId> ids;
    Bytes added;
    DeviceIndex device = 0;
    size_t orders_left = 0;
    absl::Status failure;
  };
  struct Order {
    ClientId client{};
    ChargeId segment{};
  };

  void OnSegment(const Order& order, const absl::Status& result);
  Answer AnswerTo(const Pending& pending) const;

  CoreState& state_;
  SegmentCache& segment_cache_;
  Clients& clients_;
  std::map<CallId, Pending> pending_;
  std::map<OrderId, Order> orders_;  // One for each segment that is getting new memory.
  // The calls that wait for each of those segments, whichever call ordered it.
  std::multimap<ChargeId, CallId> waiting_calls_;
};

}  // namespace mb::core
