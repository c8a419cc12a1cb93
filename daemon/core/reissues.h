#pragma once

#include <map>
#include <vector>

#include "daemon/core/clients.h"

namespace mb::core {

// Answers with charges that exist already. A segment from before a restart gets new memory first,
// under the charge that it has, since its client could not open the old.
class Reissues {
 public:
  Reissues(World& world, Stock& stock, Clients& clients)
      : world_(world), stock_(stock), clients_(clients) {}

  // `ids` are charges of `client` on one device, and `added` is as in Grant.
  void Repeat(CallId call, Client& client, std::vector<ChargeId> ids, Bytes added);
  // The same for a client's own list. It answers `call` unless it returns an error.
  absl::Status Reissue(CallId call, Client& client, const std::vector<ChargeId>& ids);

  // Returns false if the order is another's.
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

  World& world_;
  Stock& stock_;
  Clients& clients_;
  std::map<CallId, Pending> pending_;
  std::map<OrderId, Order> orders_;  // One for each segment that is getting new memory.
  // The calls that wait for each of those segments, whichever call ordered it.
  std::multimap<ChargeId, CallId> waiting_calls_;
};

}  // namespace mb::core
