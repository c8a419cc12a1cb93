#pragma once

#include <unordered_map>

#include "daemon/core/broker.h"
#include "daemon/server/devices/device_set.h"
#include "daemon/server/lifecycle/listeners.h"
#include "daemon/server/peers/evictor.h"
#include "daemon/server/rpc/call.h"
#include "daemon/server/rpc/wire.h"
#include "daemon/server/services/client_streams.h"
#include "daemon/server/services/event_log.h"
#include "daemon/state/persistent_domains.h"

namespace mb::server {

// The handlers of the Admin gRPC service: status, domains, event records, explanations,
// eviction and suspension. It checks who may see and change what, and the core trusts it on that.
// ListenerService has the service's calls about listeners. Ownership: borrows its constructor's
// arguments. Threads: only the event loop's.
class AdminService {
 public:
  AdminService(core::Broker& broker, const DeviceSet& devices, ClientStreams& streams,
               EventLog& events, Evictor& evictor, state::PersistentDomains& domains,
               state::StateStore& store, const Listeners& listeners)
      : broker_(broker),
        devices_(devices),
        streams_(streams),
        events_(events),
        evictor_(evictor),
        domains_(domains),
        store_(store),
        listeners_(listeners) {}

  void AddTo(Routes& routes);

  // Sends the core's answer, and returns true, if the call is one of this service's.
  bool Reply(core::CallId id, const core::Answer& answer);

 private:
  absl::Status GetStatus(const CallPtr&, const v1::GetStatusRequest&);
  absl::Status ListDomains(const Identity&, const v1::ListDomainsRequest&,
                           v1::ListDomainsResponse&);
  absl::Status SetDomain(const CallPtr&, const v1::SetDomainRequest&);
  absl::Status RemoveDomain(const CallPtr&, const v1::RemoveDomainRequest&);
  absl::Status FreezeDomain(const CallPtr&, const v1::FreezeDomainRequest&);
  absl::Status GetRingBounds(const Identity&, const v1::GetRingBoundsRequest&, v1::RingBounds&);
  absl::Status ReadEvent(const Identity&, const v1::ReadEventRequest&, v1::ReadEventResponse&);
  absl::Status ReadEvents(const CallPtr&, const v1::ReadEventsRequest&);
  absl::Status Explain(const Identity&, const v1::ExplainRequest&, v1::ExplainResponse&);
  absl::Status Evict(const CallPtr&, const v1::EvictRequest&);
  absl::Status Suspend(const CallPtr&, const v1::SuspendRequest&);
  absl::Status Resume(const Identity&, const v1::ResumeRequest&, v1::ResumeResponse&);

  v1::GetStatusResponse StatusFor(const core::Peer& reader) const;
  // Adds the client's own report if `reader` may see its details, and else takes its command out.
  void AddOrHideDetails(const core::Peer& reader, DeviceIndex device,
                        v1::ClientStatus& client) const;
  absl::StatusOr<const EventRing*> FindRing(v1::RingKind kind, const std::string& device) const;

  core::Broker& broker_;
  const DeviceSet& devices_;
  ClientStreams& streams_;
  EventLog& events_;
  Evictor& evictor_;
  state::PersistentDomains& domains_;
  state::StateStore& store_;
  const Listeners& listeners_;
  std::unordered_map<core::CallId, CallPtr> suspensions_;
};

}  // namespace mb::server
