#include "daemon/base/stderr_writer.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"

namespace mb {

StderrWriter::StderrWriter() {
  struct stat file {};
  if (fstat(STDERR_FILENO, &file) != 0) return;
  is_socket_ = S_ISSOCK(file.st_mode);
  if (S_ISFIFO(file.st_mode) || isatty(STDERR_FILENO) == 1) {
    nonblocking_ = UniqueFd(open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  }
}

bool StderrWriter::IsJournald() {
  const char* stream = std::getenv("JOURNAL_STREAM");
  struct stat file {};
  return stream != nullptr && fstat(STDERR_FILENO, &file) == 0 &&
         absl::StrCat(file.st_dev, ":", file.st_ino) == stream;
}

bool StderrWriter::Write(const std::string& line) {
  const size_t written = FlushRest() ? WriteSome(line) : 0;
  if (written > 0) rest_ = line.substr(written);
  return written > 0;
}

bool StderrWriter::FlushRest() {
  if (!rest_.empty()) rest_.erase(0, WriteSome(rest_));
  return rest_.empty();
}

size_t StderrWriter::WriteSome(const std::string& bytes) const {
  ssize_t written = 0;
  if (is_socket_) {
    written = send(STDERR_FILENO, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  } else if (nonblocking_) {
    written = write(nonblocking_.get(), bytes.data(), bytes.size());
  } else if (pollfd room{.fd = STDERR_FILENO, .events = POLLOUT}; poll(&room, 1, 0) > 0) {
    written = write(STDERR_FILENO, bytes.data(), bytes.size());
  }
  return std::max<ssize_t>(written, 0);
}

}  // namespace mb
