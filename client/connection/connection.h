#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection/backlog.h"
#include "client/connection/channel.h"
#include "client/connection/line.h"
#include "client/connection/link.h"
#include "client/connection/patience.h"
#include "client/connection/strand.h"
#include "client/connection/weak_list.h"
#include "common/base/clock.h"

namespace mb::connection {

class ReturnWatcher {
 public:
  virtual ~ReturnWatcher() = default;
  // A lost connection has been made again, to the same daemon or a new one. Runs on a strand that
  // all watchers of the connection share, and may call the daemon.
  virtual void OnReturn() = 0;
};

// The way to the daemon at one path, across its restarts. Thread-safe.
// Invariant: a call is sent only after all that Deliver had taken before it has been answered.
class Connection final : public Keeper::Ward, public std::enable_shared_from_this<Connection> {
 public:
  // Makes one call for Deliver.
  using Post = absl::FunctionRef<absl::Status(const Message& request, Message& response)>;

  // An empty `socket` means the default one. Where a daemon has been before, it waits kGrace for
  // the next. The error names the path and the cause.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& socket);
  Connection(const std::string& path, Keeper& keeper) : path_(path), link_(path, keeper) {}

  // Sends `request`, and again if the reply is lost, so it must be safe to repeat.
  absl::Status Call(const Message& request, Message& response,
                    const Patience& patience = Patience::Usual());

  // Runs `send`, whose calls give something back. If the daemon does not answer soon, that is no
  // error: a strand runs it again until it does, and the connection lasts until then.
  absl::Status Deliver(std::function<absl::Status(Post)> send);

  // Opens a stream and waits for its first message, which confirms it and goes to no handler. After
  // an error no handler is called.
  absl::StatusOr<std::shared_ptr<Stream>> Subscribe(const Message& request,
                                                    const StreamHandlers& handlers,
                                                    const Patience& patience);

  // Calls `use` with the descriptor behind each ticket, in order, until one fails.
  absl::Status Redeem(std::span<const uint64_t> tickets, Line::Use use);
  // See Line::HandBack. It does not wait for a daemon that is away, since the next one asks again.
  absl::Status HandBack(uint64_t buffer, int descriptor);

  void Watch(std::weak_ptr<ReturnWatcher> watcher) { watchers_.Add(std::move(watcher)); }

  // Whether the calls that can go without gRPC do so, which only an attachment tells.
  void AllowDirectCalls(bool allowed) { direct_calls_ = allowed; }

  const std::string& path() const { return path_; }

 private:
  Instant Tend() override;
  void FlushSoon();
  absl::Status AwaitBacklog(const Patience& patience);
  // Call, without regard to the backlog.
  absl::Status Exchange(const Message& request, Message& response, const Patience& patience);
  absl::Status Retry(absl::FunctionRef<absl::Status(const Channel&)> send,
                     const Patience& patience);
  // Unimplemented if the call was not made, or must be repeated, and should go over gRPC.
  absl::Status CallDirectly(const Message& request, Message& response, Instant deadline);
  // An idle line, else a new one. `fresh` tells which.
  absl::StatusOr<std::unique_ptr<Line>> TakeLine(bool& fresh);
  void PutBack(std::unique_ptr<Line> line);

  const std::string path_;
  Link link_;
  Backlog backlog_;
  WeakList<ReturnWatcher> watchers_;
  // Apart, because a watcher's calls wait for the backlog.
  const Strand backlog_strand_;
  const Strand watcher_strand_;
  std::atomic<bool> direct_calls_ = false;
  std::atomic<size_t> open_direct_calls_ = 0;
  std::mutex lines_mutex_;
  std::vector<std::unique_ptr<Line>> idle_lines_;
};

}  // namespace mb::connection
