#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/connection/channel.h"
#include "common/base/clock.h"
#include "common/os/unique_fd.h"

namespace mb::connection {

// One connection to the daemon's descriptor socket, for tickets and direct calls. The calling
// thread itself writes and reads, which spares it gRPC's work and its hand-offs between threads.
// Errors: Unavailable if the socket has closed, DeadlineExceeded if the daemon stays silent,
// and Cancelled if the thread's interrupt check gave the call up.
// Threads: one at a time.
class Line {
 public:
  // Borrows the descriptor of the ticket with this index.
  using Use = absl::FunctionRef<absl::Status(size_t index, int descriptor)>;

  // `socket` must be non-blocking.
  explicit Line(UniqueFd socket);

  // Unimplemented if the call must go over gRPC instead.
  absl::Status Call(const Message& request, Message& response, Instant deadline);
  // Calls `use` for each ticket from `next` on, and counts `next` up after each. The daemon exports
  // the following ones meanwhile.
  absl::Status Redeem(std::span<const uint64_t> tickets, size_t& next, Duration patience, Use use);
  // Gives the daemon the descriptor of the shared buffer with this id.
  absl::Status HandBack(uint64_t buffer, int descriptor, Duration patience);

  // False once an answer is outstanding for good. Destroying the line then cancels its call.
  bool usable() const { return unanswered_ == 0; }

 private:
  absl::Status AwaitAnswer(Instant deadline) const;

  UniqueFd socket_;
  std::unique_ptr<char[]> buffer_;  // NOLINT(*-avoid-c-arrays): unlike a vector, it is not zeroed.
  size_t unanswered_ = 0;
};

}  // namespace mb::connection
