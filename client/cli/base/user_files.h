#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/os/unique_fd.h"

// Reading and writing the files that a user names on the command line, as in `buffer put`, `buffer
// get` and `events --trace`. The path "-" means standard input or output.
namespace mb::cli {

// A file whose size is known before it is read. A pipe is first copied to a temporary file.
class InputFile {
 public:
  // Returns ResourceExhausted if a pipe delivers more than `max_size`, so that an endless pipe
  // cannot fill the disk.
  static absl::StatusOr<InputFile> Open(const std::string& path, Bytes max_size);

  Bytes size() const { return size_; }
  // Fills `all` with the next bytes. Fails if the file has shrunk since Open().
  absl::Status Read(std::span<std::byte> all);
  // Call it after the last Read(). Fails if the file has grown since Open().
  absl::Status Finish();

 private:
  InputFile(std::string path, UniqueFd file, Bytes size);

  std::string path_;
  UniqueFd file_;
  Bytes size_;
};

// A file that is replaced atomically: the data goes to a temporary file, which Commit() renames.
// Until then, any existing file of that name is untouched. A device or a pipe is written in place.
class OutputFile {
 public:
  OutputFile() = default;
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // Refuses to overwrite a daemon's own files, such as a ring file that the command is reading.
  absl::Status Open(const std::string& path);
  absl::Status Write(std::span<const std::byte> all);
  absl::Status Commit();

  // Whether the temporary file has a name, and so would be left behind if the process exited
  // without running the destructor.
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
