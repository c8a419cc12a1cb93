#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "client/connection/channel.h"
#include "client/connection/keeper.h"
#include "client/connection/patience.h"
#include "common/base/clock.h"
#include "common/os/unique_fd.h"

namespace mb::connection {

// A non-blocking socket that no forked child inherits. Unavailable if nobody listens.
absl::StatusOr<UniqueFd> Dial(const std::string& path, int type);

// The channel to the daemon's main socket, and its successors.
// Threads: any, but Tend only on the keeper's.
// Invariant: a channel is given up only once its socket has closed.
class Link {
 public:
  struct Round {
    Instant next = kNever;
    bool returned = false;  // There is a new channel.
  };

  Link(std::string path, Keeper& keeper) : path_(std::move(path)), keeper_(keeper) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { keeper_.Unwatch(watched_.get()); }

  // Makes the first channel. After an error, Await waits for one as if a daemon had gone.
  absl::Status Open();
  // The channel, as soon as there is one.
  absl::StatusOr<std::shared_ptr<Channel>> Await(const Patience& patience);
  // Gives the channel up if its socket has closed, and returns whether there still is one.
  bool Check();
  // Takes the next step towards a new channel, if one is needed and the step is due.
  Round Tend();

 private:
  // These need the lock.
  absl::Status MakeChannel();
  void Lose(absl::Status cause);
  Instant Redial(Instant now);

  const std::string path_;
  Keeper& keeper_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::shared_ptr<Channel> channel_;
  // A copy of the channel's socket. Without a channel: a new socket that no daemon has greeted yet.
  UniqueFd watched_;
  absl::Status cause_;  // Of the lack of a channel.
  Instant next_dial_;
  UniqueFd folder_;         // Watched while there is no channel.
  uint64_t creations_ = 0;  // The keeper's count, as last seen.
  int refusals_ = 0;        // Since it last rose.
};

}  // namespace mb::connection
