#include "client/connection/connection.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <filesystem>
#include <optional>
#include <thread>

#include "absl/strings/str_cat.h"
#include "client/connection/interrupt.h"
#include "client/stream/process.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "proto/direct.h"

namespace mb::connection {
namespace {

// Before the first pause.
constexpr int kQuickSends = 2;
// Each takes a descriptor here and in the daemon. More calls at once than this go over gRPC.
constexpr size_t kMaxLines = 16;

absl::Status Silent(const std::string& path, const Patience& patience) {
  return absl::DeadlineExceededError(
      absl::StrCat("the daemon at ", Quote(path), " did not answer in ",
                   FormatDuration(patience.silence), "; check whether it is stopped"));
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

  absl::Status Await(Instant deadline) {
    std::unique_lock lock(mutex_);
    if (!decided_.wait_until(lock, deadline, [&] { return verdict_.has_value(); })) {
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

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const std::string& socket) {
  const std::string path = ClientSocketPath(socket);
  MB_RETURN_IF_ERROR(CheckSocketPath(path));
  MB_ASSIGN_OR_RETURN(Keeper * keeper, Keeper::Get());
  // The program may change its directory before we reconnect.
  auto connection = std::make_shared<Connection>(std::filesystem::absolute(path).string(), *keeper);
  absl::Status status = connection->link_.Open();
  keeper->Adopt(connection);
  // The socket may have closed before the keeper knew whose it is.
  if (status.ok()) connection->link_.Check();
  if (absl::IsUnavailable(status) &&
      (HasBeenServed(path) || (path == kSystemSocket && NodeHasDaemon()))) {
    keeper->Wake();
    const absl::Status waited = connection->link_.Await(Patience::Usual()).status();
    if (!absl::IsUnavailable(waited)) status = waited;
  }
  if (status.ok()) return connection;
  if (!absl::IsUnavailable(status)) return status;
  return absl::UnavailableError(absl::StrCat(status.message(), "; ", AdviceForAbsentDaemon(path)));
}

Instant Connection::Tend() {
  const Link::Round round = link_.Tend();
  if (!round.returned) return round.next;
  {
    const std::lock_guard lock(lines_mutex_);
    idle_lines_.clear();
  }
  if (backlog_.Mark() != 0) FlushSoon();
  watcher_strand_.Post([self = shared_from_this()] {
    self->watchers_.ForEach([](ReturnWatcher& watcher) {
      if (!stream::ExitGuard::Exiting()) watcher.OnReturn();
    });
  });
  return round.next;
}

absl::Status Connection::Deliver(std::function<absl::Status(Post)> send) {
  // An exiting process sends nothing: its death gives everything back.
  if (stream::ExitGuard::Exiting()) return absl::OkStatus();
  Backlog::Send once = [self = shared_from_this(), send = std::move(send)] {
    return send([&](const Message& request, Message& response) {
      return self->Exchange(request, response, Patience::Brief());
    });
  };
  if (backlog_.Mark() == 0) {
    if (absl::Status status = once(); !Undelivered(status)) return status;
  }
  if (backlog_.Add(std::move(once))) FlushSoon();
  return absl::OkStatus();
}

// While there is no channel it leaves off, since the next one starts it again.
void Connection::FlushSoon() {
  backlog_strand_.Post([self = shared_from_this()] {
    if (self->backlog_.Flush() || !self->link_.Check()) return;
    std::this_thread::sleep_for(kCheckPeriod);
    self->FlushSoon();
  });
}

absl::Status Connection::AwaitBacklog(const Patience& patience) {
  const uint64_t mark = backlog_.Mark();
  if (mark == 0) return absl::OkStatus();
  const Instant deadline = patience.AnswerBy();
  while (true) {
    MB_RETURN_IF_ERROR(link_.Await(patience).status());
    if (backlog_.Await(mark, SystemClock().Now() + kCheckPeriod)) return absl::OkStatus();
    // The call would meet the same limit.
    if (absl::Status limit = backlog_.outcome(); absl::IsOutOfRange(limit)) return limit;
    if (SystemClock().Now() >= deadline || stream::ExitGuard::Exiting()) {
      return Silent(path_, patience);
    }
    MB_RETURN_IF_ERROR(CheckInterrupt());
  }
}

absl::Status Connection::Retry(absl::FunctionRef<absl::Status(const Channel&)> send,
                               const Patience& patience) {
  for (int sends = 1;; ++sends) {
    MB_ASSIGN_OR_RETURN(const std::shared_ptr<Channel> channel, link_.Await(patience));
    if (patience.before_send) patience.before_send();
    absl::Status status = send(*channel);
    if (absl::IsDeadlineExceeded(status)) return Silent(path_, patience);
    if (!absl::IsUnavailable(status)) return status;
    link_.Check();
    if (sends < kQuickSends) continue;
    // The daemon may be there and say so itself: it is shutting down, or cannot record a change.
    MB_RETURN_IF_ERROR(patience.Nap(absl::UnavailableError(
        absl::StrCat("the daemon at ", Quote(path_), " is unavailable: ", status.message()))));
  }
}

absl::Status Connection::Call(const Message& request, Message& response, const Patience& patience) {
  MB_RETURN_IF_ERROR(AwaitBacklog(patience));
  return Exchange(request, response, patience);
}

absl::Status Connection::Exchange(const Message& request, Message& response,
                                  const Patience& patience) {
  bool first = true;
  const auto send = [&](const Channel& channel) {
    if (std::exchange(first, false)) {
      absl::Status direct = CallDirectly(request, response, patience.AnswerBy());
      if (!absl::IsUnimplemented(direct)) return direct;
    }
    return channel.Call(request, response, patience.AnswerBy());
  };
  return Retry(send, patience);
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
                                                              const StreamHandlers& handlers,
                                                              const Patience& patience) {
  std::shared_ptr<Stream> stream;
  const auto open = [&](const Channel& channel) {
    const auto confirmation = std::make_shared<Confirmation>();
    const auto on_message = [confirmation, handle = handlers.on_message](const std::string& bytes) {
      return !confirmation->Decide(absl::OkStatus()) || handle(bytes);
    };
    const auto on_end = [confirmation, handle = handlers.on_end](const absl::Status& status) {
      if (confirmation->Decide(status)) handle(status);
    };
    stream = channel.Open(request, {on_message, on_end});
    absl::Status verdict = confirmation->Await(patience.AnswerBy());
    if (!verdict.ok()) stream->Cancel();
    return verdict;
  };
  MB_RETURN_IF_ERROR(Retry(open, patience));
  return stream;
}

absl::Status Connection::Redeem(std::span<const uint64_t> tickets, Line::Use use) {
  const Patience patience;
  for (size_t next = 0;;) {
    bool fresh = false;
    MB_ASSIGN_OR_RETURN(std::unique_ptr<Line> line, TakeLine(fresh));
    absl::Status status = line->Redeem(tickets, next, patience.silence, use);
    PutBack(std::move(line));
    if (absl::IsDeadlineExceeded(status)) return Silent(path_, patience);
    // An idle line may have closed long ago.
    if (fresh || !absl::IsUnavailable(status)) return status;
  }
}

absl::Status Connection::HandBack(uint64_t buffer, int descriptor) {
  while (true) {
    bool fresh = false;
    MB_ASSIGN_OR_RETURN(std::unique_ptr<Line> line, TakeLine(fresh));
    absl::Status status = line->HandBack(buffer, descriptor, Patience::Brief().silence);
    PutBack(std::move(line));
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
