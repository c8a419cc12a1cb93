#include "daemon/server/connections.h"

#include <sys/socket.h>

#include <array>

#include "daemon/server/accounts.h"
#include "daemon/server/log.h"

namespace mb::server {
namespace {

// Each tenant gets only some, so that one whose look-ups hang or flood does not keep others out.
constexpr size_t kLookupThreads = 6;
constexpr size_t kLookupsPerTenant = 2;

}  // namespace

Connections::Connections(EventLoop& loop, Doorman& doorman, core::Broker& broker, Serve serve)
    : loop_(loop),
      doorman_(doorman),
      broker_(broker),
      serve_(std::move(serve)),
      acceptor_(loop, std::bind_front(&Connections::Admit, this)),
      lookup_threads_(kLookupThreads) {}

void Connections::Shut(const Door& door) {
  acceptor_.Stop(door);
  for (auto& [socket, connection] : connections_) {
    if (connection.door.id == door.id) Close(connection);
  }
}

void Connections::CloseOutdated() {
  for (auto& [socket, connection] : connections_) {
    if (connection.relay && doorman_.IsOutdated(connection.identity->peer)) Close(connection);
  }
}

std::shared_ptr<const Identity> Connections::Find(int socket) const {
  const auto found = connections_.find(socket);
  return found == connections_.end() ? nullptr : found->second.identity;
}

void Connections::Admit(UniqueFd socket, const Door& door, bool scarce) {
  arrived_ = true;
  absl::StatusOr<Doorman::Visitor> visitor = doorman_.Admit(socket.get(), door.domain, scarce);
  std::array<int, 2> pair{};
  if (!visitor.ok() ||
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair.data()) != 0) {
    return;
  }
  const core::Tenant tenant = core::TenantOf(visitor->peer);
  auto arrival = std::make_shared<Arrival>(
      Arrival{door, *std::move(visitor), std::move(socket), UniqueFd(pair[0]), UniqueFd(pair[1])});
  if (absl::IsOutOfRange(arrival->visitor.unwatched)) return Open(*arrival);
  lookups_[tenant].waiting.push_back(std::move(arrival));
  LookUpNext(tenant);
}

void Connections::LookUpNext(const core::Tenant& tenant) {
  Lookups& lookups = lookups_.at(tenant);
  if (lookups.waiting.empty() && lookups.running == 0) return void(lookups_.erase(tenant));
  if (lookups.waiting.empty() || lookups.running == kLookupsPerTenant) return;
  ++lookups.running;
  // The arrival moves on with its task, since its leases must end on the loop's thread.
  lookup_threads_.Push([this, tenant, arrival = std::move(lookups.waiting.front())]() mutable {
    AddNames(arrival->visitor.peer);
    loop_.Post([this, tenant, named = std::move(arrival)] {
      --lookups_.at(tenant).running;
      LookUpNext(tenant);
      if (acceptor_.Accepts(named->door) && !doorman_.IsOutdated(named->visitor.peer)) Open(*named);
    });
  });
  lookups.waiting.pop_front();
}

void Connections::Open(Arrival& arrival) {
  Doorman::Visitor& visitor = arrival.visitor;
  Connection& connection = connections_[arrival.far.get()];
  Close(connection);
  auto relay =
      std::make_unique<Relay>(loop_, visitor.allotment, [this, &connection] { Close(connection); });
  if (const absl::Status started = relay->Start(std::move(arrival.client), std::move(arrival.near));
      !started.ok()) {
    return LogWarning(std::string(started.message()));
  }
  connection = {std::make_shared<const Identity>(
                    Identity{std::move(visitor.peer), visitor.unwatched, visitor.allotment}),
                arrival.door, std::move(visitor.place), std::move(relay)};

  const core::ProcessId process = connection.identity->peer.process;
  if (++open_counts_[process] == 1) broker_.OnConnection(process, /*connected=*/true);
  if (absl::IsOutOfRange(visitor.unwatched)) {
    loop_.PostAfter(kRefusalTime, [this, &connection, refused = connection.identity] {
      if (connection.identity == refused) Close(connection);
    });
  }
  serve_(std::move(arrival.far));
}

void Connections::Close(Connection& connection) {
  if (!connection.relay) return;
  connection.relay.reset();
  connection.place.reset();
  const core::ProcessId process = connection.identity->peer.process;
  if (--open_counts_[process] > 0) return;
  open_counts_.erase(process);
  broker_.OnConnection(process, /*connected=*/false);
}

}  // namespace mb::server
