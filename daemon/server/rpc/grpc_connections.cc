#include "daemon/server/rpc/grpc_connections.h"

#include <sys/socket.h>

#include <array>

#include "daemon/base/log.h"
#include "daemon/server/peers/peer_identity.h"

namespace mb::server {
namespace {

// Each quota owner gets only some of the threads, so that one whose look-ups hang or flood does not
// keep others out.
constexpr size_t kLookupThreads = 6;
constexpr size_t kLookupsPerOwner = 2;

}  // namespace

GrpcConnections::GrpcConnections(EventLoop& loop, PeerAdmission& peer_admission,
                                 core::Broker& broker, Serve serve)
    : loop_(loop),
      peer_admission_(peer_admission),
      broker_(broker),
      serve_(std::move(serve)),
      acceptor_(loop, std::bind_front(&GrpcConnections::Admit, this)),
      lookup_threads_(kLookupThreads) {}

void GrpcConnections::CloseEntryPoint(const EntryPoint& entry_point) {
  acceptor_.Stop(entry_point);
  for (auto& [socket, connection] : connections_) {
    if (connection.entry_point.id == entry_point.id) Close(connection);
  }
}

void GrpcConnections::CloseIfRightsChanged() {
  for (auto& [socket, connection] : connections_) {
    if (connection.relay && peer_admission_.HaveRightsChanged(connection.identity->peer))
      Close(connection);
  }
}

std::shared_ptr<const Identity> GrpcConnections::Find(int socket) const {
  const auto found = connections_.find(socket);
  return found == connections_.end() ? nullptr : found->second.identity;
}

void GrpcConnections::Admit(UniqueFd socket, const EntryPoint& entry_point,
                            bool out_of_descriptors) {
  arrived_ = true;
  absl::StatusOr<PeerAdmission::Result> admitted =
      peer_admission_.Admit(socket.get(), entry_point.domain, out_of_descriptors);
  std::array<int, 2> pair{};
  if (!admitted.ok() ||
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair.data()) != 0) {
    return;
  }
  const core::QuotaOwner owner = core::QuotaOwnerOf(admitted->peer);
  auto pending = std::make_shared<PendingConnection>(PendingConnection{
      entry_point, *std::move(admitted), std::move(socket), UniqueFd(pair[0]), UniqueFd(pair[1])});
  if (absl::IsOutOfRange(pending->admitted.admission_error)) return Open(*pending);
  lookups_[owner].waiting.push_back(std::move(pending));
  LookUpNext(owner);
}

void GrpcConnections::LookUpNext(const core::QuotaOwner& owner) {
  Lookups& lookups = lookups_.at(owner);
  if (lookups.waiting.empty() && lookups.running == 0) return void(lookups_.erase(owner));
  if (lookups.waiting.empty() || lookups.running == kLookupsPerOwner) return;
  ++lookups.running;
  // The connection is moved from task to task, since its leases must end on the event loop's
  // thread.
  lookup_threads_.Push([this, owner, pending = std::move(lookups.waiting.front())]() mutable {
    AddNames(pending->admitted.peer);
    loop_.Post([this, owner, named = std::move(pending)] {
      --lookups_.at(owner).running;
      LookUpNext(owner);
      if (acceptor_.Accepts(named->entry_point) &&
          !peer_admission_.HaveRightsChanged(named->admitted.peer))
        Open(*named);
    });
  });
  lookups.waiting.pop_front();
}

void GrpcConnections::Open(PendingConnection& pending) {
  PeerAdmission::Result& admitted = pending.admitted;
  Connection& connection = connections_[pending.grpc_end.get()];
  Close(connection);
  auto relay = std::make_unique<ConnectionRelay>(loop_, admitted.quota,
                                                 [this, &connection] { Close(connection); });
  if (const absl::Status started =
          relay->Start(std::move(pending.client), std::move(pending.relay_end));
      !started.ok()) {
    return LogWarning(std::string(started.message()));
  }
  connection = {std::make_shared<const Identity>(
                    Identity{std::move(admitted.peer), admitted.admission_error, admitted.quota}),
                pending.entry_point, std::move(admitted.lease), std::move(relay)};

  const core::ProcessId process = connection.identity->peer.process;
  if (++open_counts_[process] == 1) broker_.OnConnection(process, /*connected=*/true);
  if (absl::IsOutOfRange(admitted.admission_error)) {
    loop_.PostAfter(kRefusedConnectionLifetime, [this, &connection, refused = connection.identity] {
      if (connection.identity == refused) Close(connection);
    });
  }
  serve_(std::move(pending.grpc_end));
}

void GrpcConnections::Close(Connection& connection) {
  if (!connection.relay) return;
  connection.relay.reset();
  connection.lease.reset();
  const core::ProcessId process = connection.identity->peer.process;
  if (--open_counts_[process] > 0) return;
  open_counts_.erase(process);
  broker_.OnConnection(process, /*connected=*/false);
}

}  // namespace mb::server
