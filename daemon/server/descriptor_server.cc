#include "daemon/server/descriptor_server.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <utility>

#include "common/os/unix_socket.h"

namespace mb::server {
namespace {

// Bounds the descriptors and the exports that one connection can have outstanding.
constexpr size_t kMaxUnsent = 8;

// Linux lets a user have only so many descriptors on their way through sockets, so those that one
// peer leaves unread would be missing for all. The smallest buffer holds about six.
constexpr int kSmallBuffer = 1;
constexpr size_t kLongestInSmallBuffer = 2048;

void SetSendBuffer(int socket, int bytes) {
  setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
}

}  // namespace

DescriptorServer::DescriptorServer(EventLoop& loop, Doorman& doorman, const Routes& routes,
                                   Lookup lookup, Take take)
    : loop_(loop),
      doorman_(doorman),
      routes_(routes),
      lookup_(std::move(lookup)),
      take_(std::move(take)),
      acceptor_(loop, [this](UniqueFd socket, const Door& door,
                             bool /*scarce*/) { Admit(std::move(socket), door); }),
      buffer_(kMaxPacketBytes) {}

void DescriptorServer::Shut(const Door& door) {
  acceptor_.Stop(door);
  std::vector<int> sockets;
  for (const auto& [fd, peer] : peers_) {
    if (peer->door == door.id) sockets.push_back(fd);
  }
  for (const int fd : sockets) HangUp(fd);
}

void DescriptorServer::Admit(UniqueFd socket, const Door& door) {
  const int fd = socket.get();
  const absl::StatusOr<Doorman::Visitor> visitor = doorman_.Admit(fd, door.domain, false);
  if (!visitor.ok()) return;
  const absl::Status& refusal = visitor->unwatched;
  if (!refusal.ok() && !absl::IsOutOfRange(refusal)) return;
  auto watch = loop_.Add(std::move(socket), EPOLLIN, [this, fd] {
    if (!Serve(peers_.at(fd))) HangUp(fd);
  });
  if (!watch.ok()) return;
  const auto peer = peers_[fd] = std::make_shared<Peer>(Peer{.process = visitor->peer.process,
                                                             .watch = *std::move(watch),
                                                             .awaited = EPOLLIN,
                                                             .door = door.id,
                                                             .place = visitor->place,
                                                             .refusal = refusal});
  if (!visitor->peer.admin) SetSendBuffer(fd, kSmallBuffer);
  peer->small_buffer = !visitor->peer.admin;
  if (refusal.ok()) return;
  loop_.PostAfter(kRefusalTime, [this, fd, weak = std::weak_ptr(peer)] {
    if (!weak.expired()) HangUp(fd);
  });
}

bool DescriptorServer::Serve(const std::shared_ptr<Peer>& peer) {
  // If the socket is broken rather than full, this second try fails too.
  if (peer->awaited == EPOLLOUT) return Flush(*peer);
  if (peer->awaited != EPOLLIN) return false;  // Only a hang-up comes unasked.
  absl::StatusOr<Packet> packet = ReceivePacket(peer->watch->fd(), buffer_);
  if (!packet.ok() || (!peer->answers.empty() && !peer->call.expired())) return false;

  const Fill fill = Promise(peer);
  if (!peer->refusal.ok()) return Refuse(peer->refusal, packet->bytes, fill);
  if (packet->bytes.size() == sizeof(uint64_t)) {
    const uint64_t ticket = TicketOf(packet->bytes);
    if (packet->descriptor) {
      const absl::Status taken =
          take_(peer->process, ChargeId{ticket}, std::move(packet->descriptor));
      fill({TicketBytes(ticket) + std::string(taken.message())});
      return true;
    }
    lookup_(peer->process, ChargeId{ticket},
            [fill, ticket](const absl::StatusOr<device::Descriptor>& found) {
              Answer answer{TicketBytes(ticket), found.value_or(nullptr)};
              if (!absl::IsNotFound(found.status()))
                answer.packet += std::string(found.status().message());
              fill(std::move(answer));
            });
    if (peer->awaited == EPOLLIN) Flush(*peer);
    return true;
  }
  const auto call = std::make_shared<DirectCall>(
      peer->process, [fill](std::string response) { fill({std::move(response)}); });
  peer->call = call;
  return call->Start(packet->bytes, routes_);
}

// A direct call is sent back to gRPC, which the client has a connection for already.
bool DescriptorServer::Refuse(const absl::Status& why, std::string_view packet, const Fill& fill) {
  if (packet.size() == sizeof(uint64_t)) {
    fill({std::string(packet) + std::string(why.message())});
  } else {
    DirectCall({}, [&](std::string response) {
      fill({std::move(response)});
    }).Finish(absl::UnimplementedError(why.message()));
  }
  return true;
}

void DescriptorServer::HangUp(int fd) {
  const std::shared_ptr<DirectCall> call = peers_.at(fd)->call.lock();
  peers_.erase(fd);
  if (call) call->Abandon();
}

DescriptorServer::Fill DescriptorServer::Promise(const std::shared_ptr<Peer>& peer) {
  return [weak = std::weak_ptr(peer), place = &peer->answers.emplace_back()](Answer answer) {
    const std::shared_ptr<Peer> alive = weak.lock();
    if (!alive) return;
    *place = std::move(answer);
    if (alive->awaited != EPOLLOUT) Flush(*alive);
  };
}

bool DescriptorServer::Flush(Peer& peer) {
  const size_t before = peer.answers.size();
  bool full = false;
  while (!full && !peer.answers.empty() && peer.answers.front()) {
    const Answer& answer = *peer.answers.front();
    const int descriptor = answer.descriptor ? answer.descriptor->get() : -1;
    const bool widen = peer.small_buffer && answer.packet.size() > kLongestInSmallBuffer;
    if (widen) SetSendBuffer(peer.watch->fd(), kMaxPacketBytes);
    full = !SendPacket(peer.watch->fd(), answer.packet, descriptor).ok();
    if (widen) SetSendBuffer(peer.watch->fd(), kSmallBuffer);
    if (!full) peer.answers.pop_front();
  }
  uint32_t next = 0;
  if (full || peer.answers.size() < kMaxUnsent) next = full ? EPOLLOUT : EPOLLIN;
  if (std::exchange(peer.awaited, next) != next) peer.watch->Await(next);
  return peer.answers.size() < before;
}

}  // namespace mb::server
