#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/server/call.h"
#include "daemon/server/event_loop.h"
#include "membroker/v1/broker.pb.h"

namespace mb::server {

// What the server keeps for each client: its Listen stream, its offer and its latest report.
// Ownership: borrows the loop and the core, and must live for as long as the loop runs.
// Threads: the loop's.
// Invariant: the core has a client's offer exactly while that client listens.
class ClientLinks {
 public:
  ClientLinks(EventLoop& loop, core::Broker& broker) : loop_(loop), broker_(broker) {}

  // `caller` must be one that the core knows.
  void Listen(core::Caller caller, const CallPtr& stream);
  void SetOffer(core::Caller caller, core::Offer offer);
  // One that does not fit in `allotment` leaves the client without any.
  absl::Status SetReport(core::Caller caller, const membroker::v1::ClientReport& report,
                         Allotment& allotment);

  // Does not call the core, so it may serve as an effect.
  void Notify(ClientId client, const membroker::v1::Notice& notice);

  // Asks every listening client for a report, and calls `done` once all have answered or 200 ms
  // have passed. A client that is still silent since an earlier time is not waited for again.
  void CollectReports(std::function<void()> done);
  // Null if the client has made none.
  const membroker::v1::ClientReport* ReportOf(ClientId client) const;

  // Forgets one client, or all those of a process that the core no longer knows.
  void Drop(ClientId client);
  void DropEnded(core::ProcessId process);

 private:
  struct Link {
    core::Caller caller;
    CallPtr stream;
    core::Offer offer;
    std::optional<membroker::v1::ClientReport> report;
    Lease report_room;
    bool report_wanted = false;
  };

  Link& LinkOf(core::Caller caller);
  void EndStream(Link& link, const absl::Status& why);
  void StopAwaiting(ClientId client);
  void FinishCollecting();

  EventLoop& loop_;
  core::Broker& broker_;
  std::unordered_map<ClientId, Link> links_;
  std::unordered_map<core::ProcessId, std::set<ClientId>> by_process_;

  // The present round of CollectReports(), which later callers join.
  uint64_t round_ = 0;
  std::set<ClientId> awaited_;
  std::vector<std::function<void()>> collectors_;
};

}  // namespace mb::server
