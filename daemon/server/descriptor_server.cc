#include "daemon/server/descriptor_server.h"

#include <sys/epoll.h>

#include <utility>

#include "common/unix_socket.h"

namespace mb::server {
namespace {

// Bounds the descriptors and the exports that one connection can have outstanding.
constexpr size_t kMaxUnsent = 8;

}  // namespace

DescriptorServer::DescriptorServer(EventLoop& loop, ProcessTable& processes, const Routes& routes,
                                   Lookup lookup, Take take)
    : loop_(loop),
      processes_(processes),
      routes_(routes),
      lookup_(std::move(lookup)),
      take_(std::move(take)),
      acceptor_(loop, [this](UniqueFd socket, bool /*scarce*/) { Admit(std::move(socket)); }),
      buffer_(kMaxPacketBytes) {}

void DescriptorServer::Admit(UniqueFd socket) {
  const int fd = socket.get();
  const absl::StatusOr<core::ProcessId> process = processes_.Identify(fd);
  if (!process.ok()) return;
  auto watch = loop_.Add(std::move(socket), EPOLLIN, [this, fd] {
    if (!Serve(peers_.at(fd))) HangUp(fd);
  });
  if (watch.ok()) peers_[fd] = std::make_shared<Peer>(Peer{*process, *std::move(watch), EPOLLIN});
}

bool DescriptorServer::Serve(const std::shared_ptr<Peer>& peer) {
  // If the socket is broken rather than full, this second try fails too.
  if (peer->awaited == EPOLLOUT) return Flush(*peer);
  if (peer->awaited != EPOLLIN) return false;  // Only a hang-up comes unasked.
  absl::StatusOr<Packet> packet = ReceivePacket(peer->watch->fd(), buffer_);
  if (!packet.ok() || (!peer->answers.empty() && !peer->call.expired())) return false;

  const Fill fill = Promise(peer);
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
    full = !SendPacket(peer.watch->fd(), answer.packet, descriptor).ok();
    if (!full) peer.answers.pop_front();
  }
  uint32_t next = 0;
  if (full || peer.answers.size() < kMaxUnsent) next = full ? EPOLLOUT : EPOLLIN;
  if (std::exchange(peer.awaited, next) != next) peer.watch->Await(next);
  return peer.answers.size() < before;
}

}  // namespace mb::server
