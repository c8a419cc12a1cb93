#pragma once

#include "daemon/core/broker.h"
#include "daemon/server/call.h"
#include "daemon/server/client_links.h"
#include "daemon/server/device_set.h"
#include "daemon/server/event_log.h"
#include "daemon/server/evictor.h"
#include "daemon/server/listeners.h"
#include "daemon/server/wire.h"
#include "daemon/state/domain_keeper.h"

namespace mb::server {

// The Admin service. It decides who may see and change what; the core trusts it on that.
// Ownership: borrows its constructor's arguments.
// Threads: the loop's.
class AdminService {
 public:
  AdminService(core::Broker& broker, const DeviceSet& devices, ClientLinks& links, EventLog& events,
               Evictor& evictor, state::DomainKeeper& domains, state::Store& store,
               const Listeners& listeners)
      : broker_(broker),
        devices_(devices),
        links_(links),
        events_(events),
        evictor_(evictor),
        domains_(domains),
        store_(store),
        listeners_(listeners) {}

  void AddTo(Routes& routes);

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

  v1::GetStatusResponse StatusFor(const core::Peer& reader) const;
  v1::ClientStatus ClientFor(const core::Peer& reader, const core::ClientStatus& client,
                             DeviceIndex device) const;
  absl::StatusOr<const EventRing*> FindRing(v1::RingKind kind, const std::string& device) const;

  core::Broker& broker_;
  const DeviceSet& devices_;
  ClientLinks& links_;
  EventLog& events_;
  Evictor& evictor_;
  state::DomainKeeper& domains_;
  state::Store& store_;
  const Listeners& listeners_;
};

}  // namespace mb::server
