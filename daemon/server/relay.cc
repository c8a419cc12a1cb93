#include "daemon/server/relay.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>

#include "common/base/status_macros.h"

namespace mb::server {
namespace {

// A request's bytes cost far more to handle than a reply's.
constexpr size_t kRequestBytesPerTurn = 4 << 10;
constexpr size_t kReplyBytesPerTurn = 64 << 10;
// Refusals add to what the client has not read, so past this it is not heard either.
constexpr size_t kMostUnread = 2 * kReplyBytesPerTurn;
constexpr Duration kLingerTime = std::chrono::seconds(1);

bool HasHungUp(int socket) {
  pollfd request{.fd = socket, .events = POLLRDHUP};
  return poll(&request, 1, 0) > 0;
}

}  // namespace

Relay::Relay(EventLoop& loop, std::shared_ptr<Allotment> allotment, std::function<void()> on_closed)
    : loop_(loop),
      meter_(std::move(allotment),
             [&loop](std::vector<Lease> leases) {
               loop.PostAfter(kLingerTime, [kept = std::move(leases)] {});
             }),
      on_closed_(std::move(on_closed)) {}

Relay::~Relay() {
  while (server_.watch && Flush(client_) && MayReceive(server_) && Receive(server_) > 0U) {
  }
  meter_.OnClosed();
}

absl::Status Relay::Start(UniqueFd client, UniqueFd server) {
  client_.awaited = server_.awaited = EPOLLIN | EPOLLRDHUP;
  MB_ASSIGN_OR_RETURN(client_.watch,
                      loop_.Add(std::move(client), client_.awaited, [this] { OnReady(client_); }));
  MB_ASSIGN_OR_RETURN(server_.watch,
                      loop_.Add(std::move(server), server_.awaited, [this] { OnReady(server_); }));
  return absl::OkStatus();
}

void Relay::OnReady(End& end) {
  const bool there = MayReceive(end) ? Receive(end).has_value() : !HasHungUp(end.watch->fd());
  if (!there || !Flush(server_) || !Flush(client_)) return std::exchange(on_closed_, nullptr)();
  for (End* each : {&client_, &server_}) {
    uint32_t events = EPOLLRDHUP;
    if (MayReceive(*each)) events |= EPOLLIN;
    if (!Unsent(*each).empty()) events |= EPOLLOUT;
    if (std::exchange(each->awaited, events) != events) each->watch->Await(events);
  }
}

std::optional<size_t> Relay::Receive(const End& end) {
  static std::array<char, kReplyBytesPerTurn> buffer;
  const bool from_client = &end == &client_;
  const ssize_t size =
      recv(end.watch->fd(), buffer.data(), from_client ? kRequestBytesPerTurn : buffer.size(), 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  if (size <= 0) return std::nullopt;
  const std::string_view bytes(buffer.data(), size);
  if (!from_client) {
    meter_.FromServer(bytes);
  } else if (!meter_.FromClient(bytes)) {
    return std::nullopt;
  }
  return bytes.size();
}

bool Relay::MayReceive(const End& end) {
  if (&end == &server_) return meter_.to_client().empty();
  return meter_.to_server().empty() && meter_.to_client().size() < kMostUnread;
}

std::string& Relay::Unsent(const End& end) {
  return &end == &client_ ? meter_.to_client() : meter_.to_server();
}

bool Relay::Flush(const End& end) {
  std::string& unsent = Unsent(end);
  if (unsent.empty()) return true;
  const ssize_t sent = send(end.watch->fd(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
  if (sent < 0) return errno == EAGAIN || errno == EINTR;
  unsent.erase(0, sent);
  // Most connections are idle, and should not keep a buffer.
  if (unsent.empty()) unsent.shrink_to_fit();
  return true;
}

}  // namespace mb::server
