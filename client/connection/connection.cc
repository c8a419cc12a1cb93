#include "client/connection/connection.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <filesystem>
#include <optional>

#include "absl/strings/str_cat.h"
#include "client/connection/fork.h"
#include "client/connection/rpc_count.h"
#include "common/socket_path.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mb::connection {
namespace {

// How long the daemon may take over an answer, beyond the time that a request may queue.
constexpr std::chrono::seconds kPatience{30};
constexpr int kSends = 3;

absl::Status Silent(const std::string& path) {
  return absl::DeadlineExceededError(absl::StrCat("the daemon at ", Quote(path),
                                                  " did not answer in ", FormatDuration(kPatience),
                                                  "; check whether it is stopped"));
}

absl::StatusOr<UniqueFd> Dial(const std::string& path, int type) {
  const auto no_fork = HoldOffFork();
  absl::StatusOr<UniqueFd> socket = ConnectUnix(path, type | SOCK_NONBLOCK);
  if (socket.ok()) CloseInChild(socket->get(), no_fork);
  if (absl::IsNotFound(socket.status()) || absl::IsUnavailable(socket.status())) {
    return absl::UnavailableError(absl::StrCat(
        socket.status().message(), "; start membrokerd, or name its socket in $", kSocketVariable));
  }
  return socket;
}

// Whether a stream was confirmed, or why not. The first verdict stands.
class Confirmation {
 public:
  // Returns whether the stream had been confirmed before.
  bool Decide(absl::Status verdict) {
    const std::lock_guard lock(mutex_);
    if (verdict_) return verdict_->ok();
    verdict_ = std::move(verdict);
    decided_.notify_all();
    return false;
  }

  absl::Status Await() {
    std::unique_lock lock(mutex_);
    if (!decided_.wait_for(lock, kPatience, [&] { return verdict_.has_value(); })) {
      verdict_ = absl::DeadlineExceededError("");
    }
    return *verdict_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable decided_;
  std::optional<absl::Status> verdict_;
};

}  // namespace

bool ReplyLost(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const std::string& socket) {
  const std::string path = ClientSocketPath(socket);
  MB_RETURN_IF_ERROR(CheckSocketPath(path));
  // The program may change its directory before we reconnect.
  auto connection = std::make_shared<Connection>(std::filesystem::absolute(path).string());
  MB_RETURN_IF_ERROR(connection->Replace(nullptr).status());
  return connection;
}

absl::StatusOr<std::shared_ptr<Channel>> Connection::Replace(
    const std::shared_ptr<Channel>& broken) {
  const std::lock_guard lock(channel_mutex_);
  if (channel_ == broken) {
    MB_ASSIGN_OR_RETURN(UniqueFd socket, Dial(path_, SOCK_STREAM));
    channel_ = std::make_shared<Channel>(std::move(socket));
  }
  return channel_;
}

absl::Status Connection::Retry(const std::function<absl::Status(const Channel&)>& send) {
  std::shared_ptr<Channel> channel;
  absl::Status status;
  for (int sends = 0; sends < kSends; ++sends) {
    absl::StatusOr<std::shared_ptr<Channel>> next = Replace(channel);
    if (!next.ok()) {
      return absl::UnavailableError(
          absl::StrCat("lost the daemon (", status.message(), "), and ", next.status().message()));
    }
    channel = *std::move(next);
    status = send(*channel);
    if (absl::IsDeadlineExceeded(status)) return Silent(path_);
    if (!absl::IsUnavailable(status)) return status;
  }
  return absl::UnavailableError(
      absl::StrCat("the daemon at ", Quote(path_), " is unavailable: ", status.message()));
}

absl::Status Connection::Call(const Message& request, Message& response, Instant queued_until,
                              const std::function<void()>& before_resend) {
  bool sent = false;
  return Retry([&](const Channel& channel) {
    if (std::exchange(sent, true) && before_resend) before_resend();
    return channel.Call(request, response,
                        After(std::max(queued_until, SystemClock().Now()), kPatience));
  });
}

absl::StatusOr<std::shared_ptr<Stream>> Connection::Subscribe(const Message& request,
                                                              const StreamHandlers& handlers) {
  std::shared_ptr<Stream> stream;
  MB_RETURN_IF_ERROR(Retry([&](const Channel& channel) {
    const auto confirmation = std::make_shared<Confirmation>();
    const auto on_message = [confirmation, handle = handlers.on_message](const std::string& bytes) {
      return !confirmation->Decide(absl::OkStatus()) || handle(bytes);
    };
    const auto on_end = [confirmation, handle = handlers.on_end](const absl::Status& status) {
      if (confirmation->Decide(status)) handle(status);
    };
    stream = channel.Open(request, {on_message, on_end});
    absl::Status verdict = confirmation->Await();
    if (!verdict.ok()) stream->Cancel();
    return verdict;
  }));
  return stream;
}

absl::StatusOr<std::byte*> Connection::MapTicket(uint64_t ticket, Bytes size) {
  const std::lock_guard lock(ticket_mutex_);
  for (;;) {
    const bool fresh = !ticket_socket_;
    if (fresh) {
      MB_ASSIGN_OR_RETURN(ticket_socket_, Dial(DescriptorSocketPath(path_), SOCK_SEQPACKET));
    }
    absl::StatusOr<std::byte*> base = Redeem(ticket, size);
    // A late answer must not be taken for that to the next ticket.
    if (!base.ok()) ticket_socket_.Reset();
    if (fresh || !absl::IsUnavailable(base.status())) return base;
  }
}

absl::StatusOr<std::byte*> Connection::Redeem(uint64_t ticket, Bytes size) {
  CountRpc();
  MB_RETURN_IF_ERROR(SendTicket(ticket_socket_.get(), ticket));
  pollfd answer{.fd = ticket_socket_.get(), .events = POLLIN};
  constexpr int kTimeout = std::chrono::milliseconds(kPatience).count();
  if (TEMP_FAILURE_RETRY(poll(&answer, 1, kTimeout)) == 0) return Silent(path_);

  const auto no_fork = HoldOffFork();
  MB_ASSIGN_OR_RETURN(const TicketMessage message, ReceiveTicket(ticket_socket_.get()));
  if (message.ticket != ticket || !message.descriptor) {
    return absl::InternalError("the daemon has no descriptor for the segment that it granted");
  }
  void* base =
      mmap(nullptr, size.count(), PROT_READ | PROT_WRITE, MAP_SHARED, message.descriptor.get(), 0);
  if (base != MAP_FAILED && madvise(base, size.count(), MADV_DONTFORK) == 0) {
    return static_cast<std::byte*>(base);
  }
  const int error = errno;
  if (base != MAP_FAILED) munmap(base, size.count());
  return ErrnoError(error, "cannot map a segment of " + FormatBytes(size));
}

}  // namespace mb::connection
