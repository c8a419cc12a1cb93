#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

namespace mb {

// `type` is SOCK_STREAM or SOCK_SEQPACKET, optionally with SOCK_NONBLOCK. Every descriptor is
// closed on exec. Errors name the path and the cause.
absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type);
absl::StatusOr<UniqueFd> ConnectUnix(const std::string& path, int type);

// The descriptor socket (SOCK_SEQPACKET) carries tickets and direct calls, a packet each.
inline constexpr size_t kMaxPacketBytes = size_t{64} << 10;

struct Packet {
  std::string_view bytes;  // In the receiver's buffer.
  UniqueFd descriptor;
};

// Attaches `descriptor` unless it is negative.
absl::Status SendPacket(int socket, std::string_view bytes, int descriptor = -1);

// Unavailable once the peer has closed the socket. A packet that overflows `buffer` is an error.
absl::StatusOr<Packet> ReceivePacket(int socket, std::span<char> buffer);

// A client sends a ticket. The daemon echoes it, with the segment's descriptor if the ticket is
// that process's own, or followed by the reason why the driver gave none.
struct TicketMessage {
  uint64_t ticket = 0;
  UniqueFd descriptor;
  std::string problem;
};

std::string TicketBytes(uint64_t ticket);
// The ticket that `bytes` start with; they must be long enough.
uint64_t TicketOf(std::string_view bytes);

absl::Status SendTicket(int socket, uint64_t ticket);
absl::StatusOr<TicketMessage> ReceiveTicket(int socket);

}  // namespace mb
