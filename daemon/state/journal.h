#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"
#include "daemon/core/api/effects.h"
#include "daemon/state/journal_format.h"

namespace mb::state {

// The file in which the daemon records its clients and their charges, so that the next daemon can
// take them over. Each event's changes are appended; when the file is full, the whole state is
// written to a spare file of the same size, and the two are swapped. Both take their space in
// advance, so a full disk matters only once the state has outgrown them. Nothing is synced: the
// processes that the journal describes end with the system.
// Threads: one, in the one daemon that holds the socket's lock.
class Journal {
 public:
  Journal(std::string path, std::string boot_id)
      : path_(std::move(path)), spare_(path_ + ".spare"), boot_id_(std::move(boot_id)) {}

  const std::string& path() const { return path_; }
  const std::string& boot_id() const { return boot_id_; }

  // NotFound if there is no file. After any other error, call SetAside() before writing.
  absl::StatusOr<JournalContents> Read() const;
  // Renames an unusable journal, and returns its new name.
  absl::StatusOr<std::string> SetAside() const;

  // These two work as the methods of core::Effects with the same names.
  bool Append(const std::vector<core::Record>& changes);
  core::RewriteResult Rewrite(core::RecordSource state);

  // Whether the file that the last Rewrite() made has been deleted, replaced or resized since.
  bool IsLost() const;

 private:
  // If it fails, errno says why.
  UniqueFd OpenSpare() const;
  // Tries to give the spare `size` bytes, and returns how many of them it has.
  size_t PrepareSpare(size_t size) const;
  absl::Status WriteError(int error) const;

  const std::string path_;
  const std::string spare_;
  const std::string boot_id_;
  UniqueFd file_;
  size_t size_ = 0;
  size_t end_ = 0;     // The offset after the last frame.
  size_t limit_ = 0;   // Frames that would pass it cause a rewrite.
  std::string frame_;  // Kept for its capacity.
};

}  // namespace mb::state
