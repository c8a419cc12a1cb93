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
#include "client/connection/channel.h"
#include "client/connection/line.h"
#include "common/clock.h"

namespace mb::connection {

// Whether a call failed in a way that leaves open whether the daemon acted on it.
bool ReplyLost(const absl::Status& status);

// The way to one daemon, which opens a new socket when the last one has closed. Thread-safe.
class Connection {
 public:
  // An empty `socket` means the default one. The error names the path and the cause.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& socket);
  explicit Connection(std::string path) : path_(std::move(path)) {}

  // Sends `request`, and again on a new socket if the reply is lost, so it must be safe to repeat.
  // The daemon may sit on it until `queued_until`. `before_resend` may update it.
  absl::Status Call(const Message& request, Message& response, Instant queued_until = {},
                    const std::function<void()>& before_resend = nullptr);

  // Opens a stream and waits for its first message, which confirms it and goes to no handler. After
  // an error no handler is called.
  absl::StatusOr<std::shared_ptr<Stream>> Subscribe(const Message& request,
                                                    const StreamHandlers& handlers);

  // Calls `use` with the descriptor behind each ticket, in order, until one fails.
  absl::Status Redeem(std::span<const uint64_t> tickets, Line::Use use);

  // Whether the calls that can go without gRPC do so, which only an attachment tells.
  void AllowDirectCalls(bool allowed) { direct_calls_ = allowed; }

  const std::string& path() const { return path_; }

 private:
  // The present channel, or a new one if that is `broken`.
  absl::StatusOr<std::shared_ptr<Channel>> Replace(const std::shared_ptr<Channel>& broken);
  // `sends` have been made already.
  absl::Status Retry(const std::function<absl::Status(const Channel&)>& send, int sends = 0);
  // Unimplemented if the call was not made, or must be repeated, and should go over gRPC.
  absl::Status CallDirectly(const Message& request, Message& response, Instant deadline);
  // An idle line, else a new one. `fresh` tells which.
  absl::StatusOr<std::unique_ptr<Line>> TakeLine(bool& fresh);
  void PutBack(std::unique_ptr<Line> line);

  const std::string path_;
  std::mutex channel_mutex_;
  std::shared_ptr<Channel> channel_;
  std::atomic<bool> direct_calls_ = false;
  std::atomic<size_t> open_direct_calls_ = 0;
  std::mutex lines_mutex_;
  std::vector<std::unique_ptr<Line>> idle_lines_;
};

}  // namespace mb::connection
