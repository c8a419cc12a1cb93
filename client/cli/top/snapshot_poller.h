#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "client/cli/rpc/admin_client.h"
#include "common/os/unique_fd.h"

namespace mb::cli::top {

// What the daemon said at one time.
struct Snapshot {
  v1::GetStatusResponse status;
  std::vector<v1::Event> failures;  // The latest that the caller may see, newest first.
  uint64_t wall_ns = 0;
};

// Takes readings, and connects anew after a failure. Threads: one at a time.
class SnapshotReader {
 public:
  // `device` is an index or a UUID, or empty for all.
  SnapshotReader(std::string socket, std::string device)
      : socket_(std::move(socket)), device_(std::move(device)) {}

  absl::StatusOr<Snapshot> Read();

 private:
  absl::StatusOr<Snapshot> ReadConnected();
  absl::Status ReadFailures(DeviceIndex device);

  std::string socket_;
  std::string device_;
  std::unique_ptr<AdminClient> admin_;
  std::map<DeviceIndex, uint64_t> next_failure_;
  std::vector<v1::Event> failures_;
};

// Runs a Reader on a thread of its own, so that a daemon that does not answer delays no key.
class SnapshotPoller {
 public:
  struct State {
    std::shared_ptr<const Snapshot> snapshot;  // The last good one; null before the first.
    absl::Status error;                        // Of the last attempt.
    Duration unanswered_for{};                 // How long the attempt under way has taken.
  };

  // `bell` is an eventfd, which is rung after each attempt.
  SnapshotPoller(SnapshotReader reader, Duration interval, UniqueFd ready_fd);
  // Waits for the attempt under way, if there is one.
  ~SnapshotPoller();

  int ready_fd() const { return ready_fd_.get(); }
  State Latest();
  // Whether the thread has ended within `patience`.
  bool Stop(Duration timeout);

 private:
  void PollLoop(SnapshotReader& reader, Duration interval);

  UniqueFd ready_fd_;
  std::mutex mutex_;
  std::condition_variable changed_;
  State state_;
  std::optional<Instant> read_started_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace mb::cli::top
