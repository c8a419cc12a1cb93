#include "client/cli/rpc/blocking_call.h"

#include <poll.h>

#include "common/base/status_macros.h"
#include "common/os/poll_timeout.h"

namespace mb::cli {

BlockingCall::~BlockingCall() {
  session_.Forget(id_);
  session_.Send();
}

absl::StatusOr<std::optional<std::string>> BlockingCall::Next(Duration timeout) {
  const Instant deadline = After(SystemClock().Now(), timeout);
  while (true) {
    std::optional<std::string> message = session_.TakeMessage(id_);
    session_.Send();
    if (message) return message;
    if (const std::optional<absl::Status> outcome = session_.Outcome(id_)) {
      MB_RETURN_IF_ERROR(*outcome);
      return std::nullopt;
    }
    pollfd socket{session_.fd(), POLLIN};
    if (session_.wants_write()) socket.events |= POLLOUT;
    if (poll(&socket, 1, PollTimeout(deadline)) == 0) return absl::DeadlineExceededError("");
    session_.Receive();
  }
}

}  // namespace mb::cli
