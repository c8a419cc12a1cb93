#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/os/unique_fd.h"

// The files that `buffer put` reads and `buffer get` writes. "-" is standard input or output.
namespace mb::cli {

// A file whose size is known before it is read. A pipe is first copied to a temporary file.
class InputFile {
 public:
  // ResourceExhausted if a pipe brings more than `most`, so that an endless one fills no disk.
  static absl::StatusOr<InputFile> Open(const std::string& path, Bytes max_size);

  Bytes size() const { return size_; }
  // These two fail if the file's size has changed.
  absl::Status Read(std::span<std::byte> all);
  absl::Status Finish();

 private:
  InputFile(std::string path, UniqueFd file, Bytes size);

  std::string path_;
  UniqueFd file_;
  Bytes size_;
};

// A file that appears whole at Commit, or not at all; until then, whatever had its name stays. A
// device or a pipe is written in place.
class OutputFile {
 public:
  OutputFile() = default;
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // Refuses a daemon's own files, which include any ring that the command may be reading.
  absl::Status Open(const std::string& path);
  absl::Status Write(std::span<const std::byte> all);
  absl::Status Commit();

  // Whether a draft has a name, and so would outlive a sudden exit.
  bool needs_cleanup() const { return temp_has_name_; }

 private:
  absl::Status WriteError(int error) const;

  std::string path_;
  std::string target_;  // `path_` with its links followed. Empty if it is written in place.
  std::string temp_path_;
  bool temp_has_name_ = false;
  UniqueFd file_;
};

}  // namespace mb::cli
