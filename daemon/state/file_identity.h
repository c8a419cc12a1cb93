#pragma once

#include <sys/stat.h>

#include <string>

namespace mb::state {

// Tells whether a path still leads to the file that was made there. The file must be kept open,
// mapped or bound meanwhile, or a new file could get its inode number.
class FileIdentity {
 public:
  // The identity of no file.
  FileIdentity() = default;

  // Of what is at `path` now. A symbolic link is not followed.
  static FileIdentity At(const std::string& path) {
    struct stat about {};
    return lstat(path.c_str(), &about) == 0 ? FileIdentity(about) : FileIdentity();
  }
  static FileIdentity Of(int descriptor) {
    struct stat about {};
    return fstat(descriptor, &about) == 0 ? FileIdentity(about) : FileIdentity();
  }

  bool exists() const { return exists_; }
  bool IsAt(const std::string& path) const { return exists_ && *this == At(path); }
  bool operator==(const FileIdentity&) const = default;

 private:
  explicit FileIdentity(const struct stat& about)
      : exists_(true), device_(about.st_dev), inode_(about.st_ino) {}

  bool exists_ = false;
  dev_t device_ = 0;
  ino_t inode_ = 0;
};

}  // namespace mb::state
