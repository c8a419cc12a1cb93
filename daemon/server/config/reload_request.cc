#include "daemon/server/config/reload_request.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstring>
#include <fstream>
#include <optional>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "common/os/unique_fd.h"

namespace mb::server {
namespace {

constexpr size_t kMostAnswerBytes = 4096;
// An answer is one of these, and after the second comes the reason.
constexpr char kReloaded = '+';
constexpr char kRefused = '-';
constexpr int kLivenessCheckMillis = 100;

class AnswerAddress {
 public:
  explicit AnswerAddress(int32_t caller) {
    const std::string name = absl::StrCat("membrokerd-reload-", caller);
    name.copy(address_.sun_path + 1, name.size());
    size_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t size() const { return size_; }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX};
  socklen_t size_ = 0;
};

// The signal would end any other process. A daemon blocks it, in order to read it from a signalfd.
bool TakesReloadRequests(pid_t pid) {
  std::ifstream status(absl::StrCat("/proc/", pid, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("Name:") && line != "Name:\tmembrokerd") return false;
    if (line.starts_with("State:\tZ")) return false;
    if (uint64_t blocked = 0;
        line.starts_with("SigBlk:\t") && absl::SimpleHexAtoi(line.substr(8), &blocked)) {
      return ((blocked >> (ReloadRequestSignal() - 1)) & 1U) != 0;
    }
  }
  return false;
}

// The next datagram, if it is from `pid`. Anyone can send to an abstract socket.
std::optional<std::string> ReceiveAnswer(int socket, pid_t pid) {
  std::string text(kMostAnswerBytes, '\0');
  iovec data{text.data(), text.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  const ssize_t size = recvmsg(socket, &message, MSG_DONTWAIT);
  const cmsghdr* credentials = size > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
  if (credentials == nullptr || credentials->cmsg_type != SCM_CREDENTIALS) return std::nullopt;
  ucred sender{};
  std::memcpy(&sender, CMSG_DATA(credentials), sizeof sender);
  if (sender.pid != pid) return std::nullopt;
  text.resize(static_cast<size_t>(size));
  return text;
}

}  // namespace

int ReloadRequestSignal() { return SIGRTMIN; }

absl::Status RequestReload(const std::string& pid_text) {
  pid_t pid = 0;
  if (!absl::SimpleAtoi(pid_text, &pid) || !TakesReloadRequests(pid)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--reload %s: this is not the pid of a membrokerd that can be asked to reload; give the "
        "one in the lock file beside its socket",
        Quote(pid_text)));
  }
  const auto caller = static_cast<int32_t>(std::random_device()() >> 1U);
  const AnswerAddress address(caller);
  const UniqueFd answers(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (!answers || setsockopt(answers.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on) != 0 ||
      bind(answers.get(), address.get(), address.size()) != 0) {
    return ErrnoError(errno, "cannot listen for the daemon's answer");
  }
  if (sigqueue(pid, ReloadRequestSignal(), {.sival_int = caller}) != 0) {
    return ErrnoError(errno, absl::StrCat("cannot signal the daemon (pid ", pid, ")"));
  }

  for (bool lives = true; lives;) {
    lives = TakesReloadRequests(pid);
    pollfd ready{answers.get(), POLLIN};
    poll(&ready, 1, kLivenessCheckMillis);
    const std::optional<std::string> answer = ReceiveAnswer(answers.get(), pid);
    if (!answer) continue;
    if (answer->front() == kReloaded) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "the configuration was not reloaded, and nothing has changed: " + answer->substr(1));
  }
  return absl::UnavailableError("the daemon ended before it had reloaded; see its log");
}

void AnswerReloadRequest(int32_t caller, const absl::Status& outcome) {
  const std::string text = (outcome.ok() ? kReloaded : kRefused) +
                           std::string(outcome.message().substr(0, kMostAnswerBytes - 1));
  const AnswerAddress address(caller);
  const UniqueFd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // It fails if the caller has given up, and the log has the outcome in any case.
  sendto(sender.get(), text.data(), text.size(), MSG_NOSIGNAL, address.get(), address.size());
}

}  // namespace mb::server
