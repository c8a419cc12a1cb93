#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/server/rpc/call.h"
#include "daemon/server/runtime/event_loop.h"
#include "membroker/v1/broker.pb.h"

namespace mb::server {

// Keeps each client's Listen stream, on which the daemon sends it notices such as requests to give
// memory back. With the stream it keeps the client's offer, which says what kinds of memory it can
// give back, and its latest report on its heaps.
// Ownership: borrows the loop and the core, and must live for as long as the loop runs.
// Threads: only the event loop's.
// Invariant: the core has a client's offer exactly while that client has a Listen stream.
class ClientStreams {
 public:
  ClientStreams(EventLoop& loop, core::Broker& broker) : loop_(loop), broker_(broker) {}

  // `caller` must be a client that the core knows. A new stream replaces the client's earlier one.
  void Listen(core::Caller caller, const CallPtr& stream);
  void SetOffer(core::Caller caller, core::Offer offer);
  // A report that does not fit in `quota` leaves the client without any.
  absl::Status SetReport(core::Caller caller, const membroker::v1::ClientReport& report,
                         ResourceQuota& quota);

  // Sends `notice` if the client has a stream. It does not call the core, so core::Effects may call
  // it.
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
  struct ClientState {
    core::Caller caller;
    CallPtr stream;
    core::Offer offer;
    std::optional<membroker::v1::ClientReport> report;
    QuotaLease report_lease;
    bool report_wanted = false;
  };

  ClientState& StateOf(core::Caller caller);
  void EndStream(ClientState& state, const absl::Status& why);
  void StopAwaiting(ClientId client);
  void FinishCollecting();

  EventLoop& loop_;
  core::Broker& broker_;
  std::unordered_map<ClientId, ClientState> clients_;
  std::unordered_map<core::ProcessId, std::set<ClientId>> by_process_;

  // The present round of CollectReports(), which later callers join.
  uint64_t round_ = 0;
  std::set<ClientId> awaited_;
  std::vector<std::function<void()>> collectors_;
};

}  // namespace mb::server
