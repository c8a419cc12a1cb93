#include "daemon/server/log_stream.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"

namespace mb::server {

LogStream::LogStream() {
  struct stat file {};
  if (fstat(STDERR_FILENO, &file) != 0) return;
  is_socket_ = S_ISSOCK(file.st_mode);
  if (S_ISFIFO(file.st_mode) || isatty(STDERR_FILENO) == 1) {
    unblocked_ = UniqueFd(open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  }
}

bool LogStream::IsJournal() {
  const char* stream = std::getenv("JOURNAL_STREAM");
  struct stat file {};
  return stream != nullptr && fstat(STDERR_FILENO, &file) == 0 &&
         absl::StrCat(file.st_dev, ":", file.st_ino) == stream;
}

bool LogStream::Write(const std::string& line) {
  const size_t written = Finish() ? WriteSome(line) : 0;
  if (written > 0) rest_ = line.substr(written);
  return written > 0;
}

bool LogStream::Finish() {
  if (!rest_.empty()) rest_.erase(0, WriteSome(rest_));
  return rest_.empty();
}

size_t LogStream::WriteSome(const std::string& bytes) const {
  ssize_t written = 0;
  if (is_socket_) {
    written = send(STDERR_FILENO, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  } else if (unblocked_) {
    written = write(unblocked_.get(), bytes.data(), bytes.size());
  } else if (pollfd room{.fd = STDERR_FILENO, .events = POLLOUT}; poll(&room, 1, 0) > 0) {
    written = write(STDERR_FILENO, bytes.data(), bytes.size());
  }
  return std::max<ssize_t>(written, 0);
}

}  // namespace mb::server
