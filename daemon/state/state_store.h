#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "common/os/unique_fd.h"
#include "daemon/device/task_queue.h"
#include "daemon/state/stored_state.h"

// Saves the changes that operators make at run time in a file, and loads them at the next start.
namespace mb::state {

// The path of the state file of the daemon on `socket`. Its folder is `named` unless that is empty,
// else $STATE_DIRECTORY, else a default that depends on `socket`.
std::string StateFilePath(const std::string& named, const std::string& socket);

// Keeps the StoredState, the domains and listeners that operators have changed at run time, in a
// file that outlasts a reboot. A thread of its own encodes and writes the file, so the caller never
// waits for the disk. Nothing is created before the first Sync().
// Threads: the one that `post` runs tasks on.
// Invariant: it replaces only a file that it has read or written itself.
class StateStore {
 public:
  using Post = std::function<void(std::function<void()>)>;
  // An edit runs twice, once on the writer's thread, so it must own whatever it uses.
  using Edit = std::function<void(StoredState&)>;
  using Done = std::function<void(const absl::Status&)>;

  StateStore(std::string path, Post post) : path_(std::move(path)), post_(std::move(post)) {}

  // Reads the file; call it first, once. A file that is damaged, newer or unreadable is an error,
  // and is left as it is. One that another daemon has locked is read, but never written.
  absl::Status Load();

  const StoredState& state() const { return state_; }
  void Change(Edit edit);
  // Calls `done`, later, once every change so far is on the disk or has failed to get there. Those
  // that failed are tried again with the next call.
  void Sync(Done done);

 private:
  absl::Status Lock();
  absl::Status Write();
  void WriteBatch();

  const std::string path_;
  const Post post_;
  StoredState state_;

  std::mutex mutex_;
  std::vector<Edit> edits_;
  std::vector<Done> waiting_;

  // Only the writer's thread uses these, once Load() has returned.
  StoredState copy_;
  bool unwritten_ = false;
  bool owns_file_ = false;
  UniqueFd lock_;

  device::TaskQueue writer_{1};
};

}  // namespace mb::state
