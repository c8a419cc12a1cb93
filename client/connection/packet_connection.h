#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/connection/channel.h"
#include "common/base/clock.h"
#include "common/os/spin_window.h"
#include "common/os/unique_fd.h"
#include "membroker/v1/broker.pb.h"
#include "proto/convert.h"

namespace mb::connection {

// One connection to the daemon's second socket, a SOCK_SEQPACKET one that can pass file
// descriptors. It carries direct calls, which skip gRPC, and trades tickets (the ids of segments
// that the daemon has granted) for those segments' file descriptors. The calling thread itself
// writes and reads, which spares it gRPC's work and hand-offs between threads.
// Errors: Unavailable if the socket has closed, DeadlineExceeded if the daemon stays silent, and
// Cancelled if the thread's interrupt check gave the call up.
// Threads: one at a time.
class PacketConnection {
 public:
  // Borrows the descriptor of the ticket with this index.
  using DescriptorFunction = absl::FunctionRef<absl::Status(size_t index, int descriptor)>;

  // `socket` must be non-blocking.
  explicit PacketConnection(UniqueFd socket);

  // Makes a direct call. Returns Unimplemented if the call must go over gRPC instead.
  absl::Status Call(const Message& request, Message& response, Instant deadline);
  // Starts a direct call that streams its responses. The connection is then good for nothing else.
  absl::Status StartStream(const Message& request);
  // The stream's next serialised message, if one has come, or the error that it has ended with.
  absl::StatusOr<std::optional<std::string>> TakeMessage();
  // Calls Admin.GetStatus, and returns the serialised response.
  absl::StatusOr<std::string> GetStatus(Instant deadline);
  // Calls `use` for each ticket from `next` on, and counts `next` up after each. The daemon exports
  // the following ones meanwhile.
  absl::Status RedeemTickets(std::span<const uint64_t> tickets, size_t& next, Duration timeout,
                             DescriptorFunction use);
  // Gives the daemon the descriptor of the shared buffer with this id.
  absl::Status HandBackDescriptor(uint64_t buffer, int descriptor, Duration timeout);

  int fd() const { return socket_.get(); }
  // False once a call has ended without its answer. Destroying the connection then cancels that
  // call.
  bool usable() const { return unanswered_ == 0; }

 private:
  // The serialised response of a direct call, and the descriptor that came with it, if any.
  struct Response {
    std::string bytes;
    UniqueFd file;
  };

  absl::StatusOr<Response> Exchange(std::string type, std::string request, Instant deadline);
  absl::Status SendRequest(std::string type, std::string request);
  // The packet's descriptor goes to `file`.
  absl::StatusOr<v1::DirectResponse> ReceiveResponse(UniqueFd& file);
  absl::Status AwaitAnswer(Instant deadline);

  UniqueFd socket_;
  std::unique_ptr<char[]> buffer_;  // NOLINT(*-avoid-c-arrays): unlike a vector, it is not zeroed.
  size_t unanswered_ = 0;
  SpinWindow spin_window_{std::chrono::microseconds(200)};  // Most answers come within that.
};

}  // namespace mb::connection
