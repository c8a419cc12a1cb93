#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "client/connection/channel.h"
#include "client/connection/reconnector.h"
#include "client/connection/retry_policy.h"
#include "common/base/clock.h"
#include "common/os/unique_fd.h"

// Connecting to the daemon's socket, and connecting again after that socket has closed.
namespace mb::connection {

// Connects a non-blocking Unix socket that no forked child inherits. Unavailable if nobody listens.
absl::StatusOr<UniqueFd> Dial(const std::string& path, int type);

// Holds the gRPC Channel to the daemon's main socket, and replaces it with a new one after the
// socket has closed.
// Threads: any, but AdvanceReconnect only on the reconnector's thread.
// Invariant: a channel is given up only once its socket has closed.
class ReconnectingChannel {
 public:
  struct Progress {
    Instant next = kNever;     // When to call AdvanceReconnect again.
    bool reconnected = false;  // There is a new channel.
  };

  ReconnectingChannel(std::string path, Reconnector& reconnector)
      : path_(std::move(path)), reconnector_(reconnector) {}
  ReconnectingChannel(const ReconnectingChannel&) = delete;
  ReconnectingChannel& operator=(const ReconnectingChannel&) = delete;
  ~ReconnectingChannel() { reconnector_.Unwatch(watched_.get()); }

  // Makes the first channel. After an error, Await waits for one as if a daemon had gone.
  absl::Status Open();
  // The channel, as soon as there is one.
  absl::StatusOr<std::shared_ptr<Channel>> Await(const RetryPolicy& policy);
  // Gives the channel up if its socket has closed, and returns whether there still is one.
  bool Check();
  // Takes the next step towards a new channel, if one is needed and the step is due.
  Progress AdvanceReconnect();

 private:
  // These need the lock.
  absl::Status MakeChannel();
  void DropChannel(absl::Status cause);
  Instant Redial(Instant now);

  const std::string path_;
  Reconnector& reconnector_;
  std::mutex mutex_;
  std::condition_variable reconnected_;
  std::shared_ptr<Channel> channel_;
  // A copy of the channel's socket. Without a channel: a new socket that no daemon has greeted yet.
  UniqueFd watched_;
  absl::Status cause_;  // Why there is no channel.
  Instant next_dial_;
  UniqueFd folder_;         // Watched while there is no channel.
  uint64_t creations_ = 0;  // The reconnector's count, as last seen.
  int failed_dials_ = 0;    // Since that count last rose.
};

}  // namespace mb::connection
