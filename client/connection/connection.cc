#include "client/connection/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <condition_variable>
#include <filesystem>
#include <optional>

#include "absl/strings/str_cat.h"
#include "client/connection/fork.h"
#include "common/socket_path.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "common/unix_socket.h"
#include "proto/direct.h"

namespace mb::connection {
namespace {

// How long the daemon may take over an answer, beyond the time that a request may queue.
constexpr std::chrono::seconds kPatience{30};
constexpr int kSends = 3;
// Each takes a descriptor here and in the daemon. More calls at once than this go over gRPC.
constexpr size_t kMaxLines = 16;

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

absl::Status Connection::Retry(const std::function<absl::Status(const Channel&)>& send, int sends) {
  std::shared_ptr<Channel> channel;
  absl::Status status;
  for (; sends < kSends; ++sends) {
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
  const auto deadline = [&] {
    return After(std::max(queued_until, SystemClock().Now()), kPatience);
  };
  absl::Status direct = CallDirectly(request, response, deadline());
  if (absl::IsDeadlineExceeded(direct)) return Silent(path_);
  if (!absl::IsUnimplemented(direct) && !absl::IsUnavailable(direct)) return direct;

  bool sent = absl::IsUnavailable(direct);
  const auto send = [&](const Channel& channel) {
    if (std::exchange(sent, true) && before_resend) before_resend();
    return channel.Call(request, response, deadline());
  };
  return Retry(send, sent ? 1 : 0);
}

absl::Status Connection::CallDirectly(const Message& request, Message& response, Instant deadline) {
  absl::Status status = absl::UnimplementedError("");
  if (!direct_calls_ || !IsDirectType(request.GetTypeName())) return status;
  if (++open_direct_calls_ <= kMaxLines) {
    bool fresh = false;
    if (absl::StatusOr<std::unique_ptr<Line>> line = TakeLine(fresh); line.ok()) {
      status = (*line)->Call(request, response, deadline);
      PutBack(*std::move(line));
    }
  }
  --open_direct_calls_;
  return status;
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

absl::Status Connection::Redeem(std::span<const uint64_t> tickets, Line::Use use) {
  for (size_t next = 0;;) {
    bool fresh = false;
    MB_ASSIGN_OR_RETURN(std::unique_ptr<Line> line, TakeLine(fresh));
    absl::Status status = line->Redeem(tickets, next, kPatience, use);
    PutBack(std::move(line));
    if (absl::IsDeadlineExceeded(status)) return Silent(path_);
    // An idle line may have closed long ago.
    if (fresh || !absl::IsUnavailable(status)) return status;
  }
}

absl::StatusOr<std::unique_ptr<Line>> Connection::TakeLine(bool& fresh) {
  if (const std::lock_guard lock(lines_mutex_); !idle_lines_.empty()) {
    std::unique_ptr<Line> line = std::move(idle_lines_.back());
    idle_lines_.pop_back();
    return line;
  }
  fresh = true;
  MB_ASSIGN_OR_RETURN(UniqueFd socket, Dial(DescriptorSocketPath(path_), SOCK_SEQPACKET));
  return std::make_unique<Line>(std::move(socket));
}

void Connection::PutBack(std::unique_ptr<Line> line) {
  const std::lock_guard lock(lines_mutex_);
  if (line->usable() && idle_lines_.size() < kMaxLines) idle_lines_.push_back(std::move(line));
}

}  // namespace mb::connection
