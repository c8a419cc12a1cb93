#include "client/cli/base/user_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/trace/protected_files.h"
#include "common/base/clock.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kAnyoneMayWrite = 0666;  // Less the umask.

absl::Status CannotRead(int error, const std::string& path) {
  return ErrnoError(error, "cannot read " + Quote(path));
}

absl::Status SizeChangedError(const std::string& path) {
  return absl::DataLossError(absl::StrFormat(
      "the size of %s changed while it was read; try again once it is complete", Quote(path)));
}

// Returns zero, or the error's number.
int WriteAll(int file, std::span<const std::byte> rest) {
  while (!rest.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(file, rest.data(), rest.size()));
    if (written < 0) return errno;
    rest = rest.subspan(written);
  }
  return 0;
}

absl::StatusOr<UniqueFd> CopyToTempFile(int source, const std::string& path, Bytes max_size) {
  const char* folder = std::getenv("TMPDIR");
  std::string name = std::string(folder != nullptr ? folder : "/var/tmp") + "/membroker-XXXXXX";
  const std::string action = "cannot copy " + Quote(path) + " to a temporary file in $TMPDIR";
  UniqueFd spool(mkostemp(name.data(), O_CLOEXEC));
  if (!spool) return ErrnoError(errno, action);
  unlink(name.c_str());
  std::vector<std::byte> block(MiB(1).count());
  Bytes size;
  while (const ssize_t count = TEMP_FAILURE_RETRY(read(source, block.data(), block.size()))) {
    if (count < 0) return CannotRead(errno, path);
    size += Bytes(count);
    if (size > max_size) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "%s brings more than the %s that the domain may hold; raise its max, or send less",
          Quote(path), FormatBytes(max_size)));
    }
    if (const int error = WriteAll(spool.get(), std::span(block).first(count))) {
      return ErrnoError(error, action);
    }
  }
  lseek(spool.get(), 0, SEEK_SET);
  return spool;
}

// Also follows a link to a file that does not exist yet.
fs::path FollowLinks(fs::path path) {
  constexpr int kMaxLinks = 40;
  for (int links = 0; links < kMaxLinks; ++links) {
    std::error_code no_link;
    const fs::path next = fs::read_symlink(path, no_link);
    if (no_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

}  // namespace

InputFile::InputFile(std::string path, UniqueFd file, Bytes size)
    : path_(std::move(path)), file_(std::move(file)), size_(size) {}

absl::StatusOr<InputFile> InputFile::Open(const std::string& path, Bytes max_size) {
  UniqueFd file(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat info {};
  if (!file || fstat(file.get(), &info) != 0) return CannotRead(errno, path);
  if (S_ISDIR(info.st_mode)) {
    return absl::InvalidArgumentError(Quote(path) + " is a folder; name a file");
  }
  // The kernel's own files have no blocks, and sizes that mean nothing.
  const bool sized = S_ISREG(info.st_mode) && (info.st_blocks > 0 || info.st_size > 4096);
  if (!sized && !S_ISBLK(info.st_mode)) {
    MB_ASSIGN_OR_RETURN(file, CopyToTempFile(file.get(), path, max_size));
  }
  const off_t start = lseek(file.get(), 0, SEEK_CUR);
  const off_t end = lseek(file.get(), 0, SEEK_END);
  if (end < 0 || lseek(file.get(), start, SEEK_SET) < 0) return CannotRead(errno, path);
  return InputFile(path, std::move(file), Bytes(end) - Bytes(start));
}

absl::Status InputFile::Read(std::span<std::byte> all) {
  while (!all.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file_.get(), all.data(), all.size()));
    if (count <= 0) return count < 0 ? CannotRead(errno, path_) : SizeChangedError(path_);
    all = all.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status InputFile::Finish() {
  std::byte more{};
  return read(file_.get(), &more, 1) > 0 ? SizeChangedError(path_) : absl::OkStatus();
}

OutputFile::~OutputFile() {
  if (temp_has_name_) unlink(temp_path_.c_str());
}

absl::Status OutputFile::Open(const std::string& path) {
  path_ = path;
  if (path.empty()) return absl::InvalidArgumentError("'' is not a path; name a file");
  struct stat info {};
  const bool exists = stat(path.c_str(), &info) == 0;
  // The shell may have opened a plain file as standard output, to append to it.
  const bool standard = path == "-" || path == "/dev/stdout";
  if (!standard && !exists && errno != ENOENT) return WriteError(errno);
  // Standard output may well be a socket, and is then no daemon's.
  std::error_code ignored;
  if (!standard || fs::is_regular_file("/dev/stdout", ignored)) {
    MB_RETURN_IF_ERROR(trace::CheckReplaceable(standard ? "/dev/stdout" : path));
  }
  if (standard || (exists && !S_ISREG(info.st_mode))) {
    file_ = UniqueFd(standard ? dup(STDOUT_FILENO) : open(path.c_str(), O_WRONLY | O_CLOEXEC));
    return file_ ? absl::OkStatus() : WriteError(errno);
  }
  if (exists && access(path.c_str(), W_OK) != 0) return WriteError(errno);

  const fs::path target = FollowLinks(path);
  const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
  target_ = target;
  temp_path_ = folder / absl::StrFormat(".membroker-%d-%x", getpid(), SystemClock().WallNanos());
  // A file without a name leaves nothing behind even after SIGKILL, but not every file system has
  // those, and naming one takes /proc.
  if (access("/proc/self/fd", X_OK) == 0) {
    file_ = UniqueFd(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kAnyoneMayWrite));
  }
  if (!file_) {
    file_ = UniqueFd(
        open(temp_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kAnyoneMayWrite));
    if (!file_) return WriteError(errno);
    temp_has_name_ = true;
  }
  if (!exists) return absl::OkStatus();
  // Only root may give a file away, so for others it becomes their own.
  std::ignore = fchown(file_.get(), info.st_uid, info.st_gid);
  return fchmod(file_.get(), info.st_mode & ACCESSPERMS) == 0 ? absl::OkStatus()
                                                              : WriteError(errno);
}

absl::Status OutputFile::Write(std::span<const std::byte> all) {
  const int error = WriteAll(file_.get(), all);
  if (error == EPIPE) return absl::CancelledError("the reader has all that it wants");
  return error == 0 ? absl::OkStatus() : WriteError(error);
}

absl::Status OutputFile::Commit() {
  if (target_.empty()) return absl::OkStatus();
  // A full disk or a network file system may report a failed write only now.
  if (fsync(file_.get()) != 0) return WriteError(errno);
  if (!temp_has_name_) {
    const std::string own = absl::StrFormat("/proc/self/fd/%d", file_.get());
    temp_has_name_ =
        linkat(AT_FDCWD, own.c_str(), AT_FDCWD, temp_path_.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }
  if (!temp_has_name_ || std::rename(temp_path_.c_str(), target_.c_str()) != 0)
    return WriteError(errno);
  temp_has_name_ = false;
  return absl::OkStatus();
}

absl::Status OutputFile::WriteError(int error) const {
  return ErrnoError(error, "cannot write " + Quote(path_));
}

}  // namespace mb::cli
