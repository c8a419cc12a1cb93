#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

// Unix sockets, and the packets of the daemon's descriptor socket. That is a SOCK_SEQPACKET socket
// beside the gRPC one, which can pass file descriptors.
namespace mb {

// `type` is SOCK_STREAM or SOCK_SEQPACKET, optionally with SOCK_NONBLOCK. Every descriptor is
// closed on exec. Errors name the path and the cause.
absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type);
absl::StatusOr<UniqueFd> ConnectUnix(const std::string& path, int type);

// The limit for a packet on the descriptor socket. Each holds one ticket or one direct call (see
// proto/direct.h).
inline constexpr size_t kMaxPacketBytes = size_t{64} << 10;

struct Packet {
  std::string_view bytes;  // In the receiver's buffer.
  UniqueFd descriptor;
};

// Attaches `descriptor` unless it is negative.
absl::Status SendPacket(int socket, std::string_view bytes, int descriptor = -1);

// Unavailable once the peer has closed the socket. A packet that overflows `buffer` is an error.
absl::StatusOr<Packet> ReceivePacket(int socket, std::span<char> buffer);

// A ticket is a number that a client gets with a segment, and trades for the segment's file
// descriptor. The client sends the ticket, and the daemon echoes it. If the ticket belongs to that
// process, the echo carries the `descriptor`, or else the `problem` for which the driver gave none.
struct TicketMessage {
  uint64_t ticket = 0;
  UniqueFd descriptor;
  std::string problem;
};

// A ticket as the bytes of a packet.
std::string TicketBytes(uint64_t ticket);
// The ticket that `bytes` start with; they must be long enough.
uint64_t TicketOf(std::string_view bytes);

absl::Status SendTicket(int socket, uint64_t ticket);
absl::StatusOr<TicketMessage> ReceiveTicket(int socket);

}  // namespace mb
