#include "client/connection/packet_connection.h"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "client/connection/fork.h"
#include "client/connection/interrupt.h"
#include "client/connection/rpc_count.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/poll_timeout.h"
#include "common/os/unix_socket.h"
#include "proto/direct.h"

namespace mb::connection {
namespace {

// Tickets that are sent before their turn. Each can be a descriptor in flight.
constexpr size_t kTicketsAhead = 8;

// A forked child closes the descriptor, which would otherwise keep the memory alive.
absl::StatusOr<TicketMessage> ReceiveUninherited(int socket) {
  const auto no_fork = HoldOffFork();
  absl::StatusOr<TicketMessage> message = ReceiveTicket(socket);
  if (message.ok() && message->descriptor) CloseInChild(message->descriptor.get(), no_fork);
  return message;
}

absl::Status MalformedReply(const std::string& type) {
  return absl::InternalError("the daemon's reply to a " + type + " is malformed");
}

}  // namespace

PacketConnection::PacketConnection(UniqueFd socket)
    : socket_(std::move(socket)), buffer_(new char[kMaxPacketBytes]) {}

absl::Status PacketConnection::Call(const Message& request, Message& response, Instant deadline) {
  MB_ASSIGN_OR_RETURN(const Response answer,
                      Exchange(request.GetTypeName(), request.SerializeAsString(), deadline));
  return response.ParseFromString(answer.bytes) ? absl::OkStatus()
                                                : MalformedReply(request.GetTypeName());
}

absl::StatusOr<std::string> PacketConnection::GetStatus(Instant deadline) {
  const std::string type(kStatusRequestType);
  MB_ASSIGN_OR_RETURN(const Response answer, Exchange(type, "", deadline));
  struct stat facts {};
  if (fstat(answer.file.get(), &facts) != 0) return MalformedReply(type);
  std::string status(facts.st_size, '\0');
  if (pread(answer.file.get(), status.data(), status.size(), 0) != facts.st_size)
    return MalformedReply(type);
  return status;
}

absl::Status PacketConnection::StartStream(const Message& request) {
  return SendRequest(request.GetTypeName(), request.SerializeAsString());
}

absl::StatusOr<std::optional<std::string>> PacketConnection::TakeMessage() {
  if (pollfd next{.fd = socket_.get(), .events = POLLIN}; poll(&next, 1, 0) <= 0) {
    return std::nullopt;
  }
  UniqueFd file;
  MB_ASSIGN_OR_RETURN(v1::DirectResponse answer, ReceiveResponse(file));
  if (answer.code() != 0) return DaemonError(answer.code(), answer.message());
  if (!answer.has_response()) return absl::UnavailableError("the daemon ended the stream");
  return std::move(*answer.mutable_response());
}

absl::StatusOr<PacketConnection::Response> PacketConnection::Exchange(std::string type,
                                                                      std::string request,
                                                                      Instant deadline) {
  MB_RETURN_IF_ERROR(SendRequest(std::move(type), std::move(request)));
  MB_RETURN_IF_ERROR(AwaitAnswer(deadline));
  UniqueFd file;
  MB_ASSIGN_OR_RETURN(v1::DirectResponse answer, ReceiveResponse(file));
  --unanswered_;
  if (answer.code() != 0) return DaemonError(answer.code(), answer.message());
  return Response{std::move(*answer.mutable_response()), std::move(file)};
}

absl::Status PacketConnection::SendRequest(std::string type, std::string request) {
  v1::DirectRequest question;
  question.set_type(std::move(type));
  question.set_request(std::move(request));
  const std::string bytes = question.SerializeAsString();
  if (bytes.size() > kMaxPacketBytes) return absl::UnimplementedError("the request is too long");

  CountRpc();
  ++unanswered_;
  const absl::Status sent = SendPacket(socket_.get(), bytes);
  return sent.ok() ? sent : absl::UnavailableError(sent.message());
}

absl::StatusOr<v1::DirectResponse> PacketConnection::ReceiveResponse(UniqueFd& file) {
  absl::StatusOr<Packet> packet = ReceivePacket(socket_.get(), {buffer_.get(), kMaxPacketBytes});
  if (!packet.ok()) return absl::UnavailableError(packet.status().message());
  file = std::move(packet->descriptor);
  v1::DirectResponse answer;
  if (!answer.ParseFromString(packet->bytes)) return MalformedReply("direct call");
  return answer;
}

absl::Status PacketConnection::RedeemTickets(std::span<const uint64_t> tickets, size_t& next,
                                             Duration timeout, DescriptorFunction use) {
  CountRpc();
  for (; next < tickets.size(); ++next) {
    while (unanswered_ < std::min(kTicketsAhead, tickets.size() - next)) {
      MB_RETURN_IF_ERROR(SendTicket(socket_.get(), tickets[next + unanswered_++]));
    }
    MB_RETURN_IF_ERROR(AwaitAnswer(After(SystemClock().Now(), timeout)));
    MB_ASSIGN_OR_RETURN(const TicketMessage message, ReceiveUninherited(socket_.get()));
    if (message.ticket != tickets[next] || !message.descriptor) {
      return absl::InternalError("the daemon has no descriptor for the segment that it granted" +
                                 (message.problem.empty() ? "" : ": " + message.problem));
    }
    --unanswered_;
    MB_RETURN_IF_ERROR(use(next, message.descriptor.get()));
  }
  return absl::OkStatus();
}

absl::Status PacketConnection::HandBackDescriptor(uint64_t buffer, int descriptor,
                                                  Duration timeout) {
  CountRpc();
  ++unanswered_;
  MB_RETURN_IF_ERROR(SendPacket(socket_.get(), TicketBytes(buffer), descriptor));
  MB_RETURN_IF_ERROR(AwaitAnswer(After(SystemClock().Now(), timeout)));
  MB_ASSIGN_OR_RETURN(const TicketMessage answer, ReceiveUninherited(socket_.get()));
  --unanswered_;
  return answer.problem.empty() ? absl::OkStatus() : absl::FailedPreconditionError(answer.problem);
}

absl::Status PacketConnection::AwaitAnswer(Instant deadline) {
  pollfd answer{.fd = socket_.get(), .events = POLLIN};
  for (spin_window_.Open(); spin_window_.active(); spin_window_.Yield()) {
    if (poll(&answer, 1, 0) > 0) return absl::OkStatus();
  }
  while (true) {
    const int ready = poll(&answer, 1, PollTimeout(std::min(deadline, NextInterruptCheck())));
    if (ready > 0) return absl::OkStatus();
    if (ready < 0 && errno != EINTR) {
      return absl::UnavailableError(ErrnoError(errno, "cannot wait for the daemon").message());
    }
    if (SystemClock().Now() >= deadline) return absl::DeadlineExceededError("");
    MB_RETURN_IF_ERROR(CheckInterrupt());
  }
}

}  // namespace mb::connection
