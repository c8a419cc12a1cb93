#include "tests/client/library/relay.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>
#include <utility>

#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"

namespace mb::test {
namespace {

// Whether the HTTP/2 frames in `bytes` hold one of DATA, which carries a reply's message.
bool HasMessage(const std::string& bytes) {
  const auto at = [&](size_t index) { return size_t{static_cast<unsigned char>(bytes[index])}; };
  for (size_t frame = 0; frame + 9 <= bytes.size();) {
    if (at(frame + 3) == 0) return true;
    frame += 9 + (at(frame) << 16U | at(frame + 1) << 8U | at(frame + 2));
  }
  return false;
}

bool IsReadable(const UniqueFd& socket, int timeout_ms) {
  pollfd watched{socket.get(), POLLIN};
  return poll(&watched, 1, timeout_ms) > 0;
}

}  // namespace

Relay::Relay(const TestDaemon& daemon)
    : daemon_socket_(daemon.socket()),
      listener_(ListenUnix(socket(), SOCK_STREAM).value()),
      packet_listener_(ListenUnix(DescriptorSocketPath(socket()), SOCK_SEQPACKET).value()),
      thread_(&Relay::Run, this),
      packet_thread_(&Relay::RunPackets, this) {}

Relay::~Relay() {
  shutdown(listener_.get(), SHUT_RDWR);
  shutdown(packet_listener_.get(), SHUT_RDWR);
  thread_.join();
  packet_thread_.join();
}

void Relay::Cut() {
  std::unique_lock lock(mutex_);
  // Direct calls do not need the main socket, so its connection may not have been accepted yet.
  accepted_.wait(lock, [&] { return client_ || !IsReadable(listener_, 0); });
  shutdown(client_.get(), SHUT_RDWR);
  for (const UniqueFd& end : packet_connections_) shutdown(end.get(), SHUT_RDWR);
}

void Relay::Hide(bool hidden) const {
  for (const std::string& path : {socket(), DescriptorSocketPath(socket())}) {
    const std::string elsewhere = path + ".hidden";
    std::filesystem::rename(hidden ? path : elsewhere, hidden ? elsewhere : path);
  }
}

void Relay::Rewrite(std::string from, std::string to) {
  const std::lock_guard lock(mutex_);
  from_ = std::move(from);
  to_ = std::move(to);
}

void Relay::Run() {
  while (true) {
    if (!IsReadable(listener_, -1)) continue;
    std::unique_lock lock(mutex_);
    const int client = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC);
    if (client < 0) return;
    client_.Reset(client);
    accepted_.notify_all();
    const UniqueFd daemon = ConnectUnix(daemon_socket_, SOCK_STREAM).value();
    std::array<pollfd, 3> ends{{{client, POLLIN}, {daemon.get(), POLLIN}, {listener_.get(), 0}}};
    do {
      lock.unlock();
      poll(ends.data(), ends.size(), -1);
      lock.lock();
    } while (ends[2].revents == 0 && (ends[0].revents == 0 || Pass(client, daemon.get(), false)) &&
             (ends[1].revents == 0 || Pass(daemon.get(), client, true)));
    client_.Reset();
  }
}

bool Relay::Pass(int from, int to, bool reply) {
  std::string bytes(65536, '\0');
  const ssize_t size = read(from, bytes.data(), bytes.size());
  if (size <= 0) return false;
  bytes.resize(size);
  if (!reply) used_grpc_ = true;
  if (reply && !Alter(bytes, HasMessage(bytes))) return false;
  return send(to, bytes.data(), bytes.size(), MSG_NOSIGNAL) == size;
}

void Relay::RunPackets() {
  while (true) {
    std::vector<pollfd> ends;
    for (const UniqueFd& end : packet_connections_) ends.push_back({end.get(), POLLIN});
    ends.push_back({packet_listener_.get(), POLLIN});
    poll(ends.data(), ends.size(), -1);
    const std::lock_guard lock(mutex_);
    for (size_t at = 0; at < packet_connections_.size(); ++at) {
      if (ends[at].revents == 0 || PassPacket(ends[at].fd, ends[at ^ 1U].fd, at % 2 == 1)) continue;
      const auto pair = packet_connections_.begin() + static_cast<ptrdiff_t>(at - at % 2);
      packet_connections_.erase(pair, pair + 2);
      break;
    }
    if (ends.back().revents == 0) continue;
    UniqueFd client(accept4(packet_listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!client) return;
    packet_connections_.push_back(std::move(client));
    packet_connections_.push_back(
        ConnectUnix(DescriptorSocketPath(daemon_socket_), SOCK_SEQPACKET).value());
  }
}

bool Relay::PassPacket(int from, int to, bool reply) {
  std::vector<char> buffer(kMaxPacketBytes);
  const absl::StatusOr<Packet> packet = ReceivePacket(from, buffer);
  if (!packet.ok()) return false;
  std::string bytes(packet->bytes);
  if (!reply && bytes.size() != sizeof(uint64_t)) {
    if (int left = refusals_; left > 0 && refusals_.compare_exchange_strong(left, left - 1)) {
      // A DirectResponse with OUT_OF_RANGE.
      return SendPacket(from, "\010\013\022\007a limit").ok();
    }
    if (to_grpc_) return SendPacket(from, "\010\014").ok();  // UNIMPLEMENTED.
    ++direct_calls_;
  }
  if (reply && !packet->descriptor && !Alter(bytes, /*has_message=*/true)) return false;
  return SendPacket(to, bytes, packet->descriptor.get()).ok();
}

bool Relay::Alter(std::string& reply, bool has_message) {
  if (losses_ > 0 && has_message) {
    --losses_;
    return false;
  }
  if (const size_t at = reply.find(from_); at != std::string::npos) {
    reply.replace(at, from_.size(), to_);
  }
  return true;
}

}  // namespace mb::test
