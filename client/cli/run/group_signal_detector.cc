#include "client/cli/run/group_signal_detector.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>

namespace mb::cli {
namespace {

constexpr int kAnswerTimeoutMillis = 1000;

size_t CommandLineSize() {
  std::ifstream file("/proc/self/cmdline");
  return std::string(std::istreambuf_iterator<char>(file), {}).size();
}

[[noreturn]] void AnswerQueries(int socket, size_t command_line_size) {
  // The child hides its name and command line. Otherwise `pkill membroker` would signal it too,
  // which would look like a signal to the group.
  prctl(PR_SET_NAME, "signal-witness");
  std::memset(program_invocation_name, 0, command_line_size);
  dup2(socket, STDIN_FILENO);
  closefrom(STDIN_FILENO + 1);
  int signal = 0;
  while (read(STDIN_FILENO, &signal, sizeof signal) == sizeof signal) {
    sigset_t asked;
    sigemptyset(&asked);
    sigaddset(&asked, signal);
    const timespec at_once{};
    const bool got = sigtimedwait(&asked, nullptr, &at_once) == signal;
    send(STDIN_FILENO, &got, sizeof got, MSG_NOSIGNAL);
  }
  _exit(0);
}

}  // namespace

GroupSignalDetector::GroupSignalDetector() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
  socket_.Reset(ends[0]);
  const UniqueFd far_end(ends[1]);
  const size_t command_line_size = CommandLineSize();
  pid_ = fork();
  if (pid_ == 0) AnswerQueries(far_end.get(), command_line_size);
}

GroupSignalDetector::~GroupSignalDetector() {
  if (pid_ < 0) return;
  kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
}

bool GroupSignalDetector::WasSentToGroup(int signal) { return Ask(signal).value_or(false); }

bool GroupSignalDetector::WasGroupKilled() {
  if (pid_ > 0) kill(pid_, SIGCONT);  // A stopped child would not answer either.
  return !Ask(SIGCONT).has_value();
}

void GroupSignalDetector::MoveTo(pid_t group) const {
  if (pid_ > 0) setpgid(pid_, group);
}

// The kernel signals a group's youngest member first, so the child has the signal by now.
std::optional<bool> GroupSignalDetector::Ask(int signal) {
  pollfd answer{socket_.get(), POLLIN};
  bool got = false;
  if (send(socket_.get(), &signal, sizeof signal, MSG_NOSIGNAL) < 0 ||
      TEMP_FAILURE_RETRY(poll(&answer, 1, kAnswerTimeoutMillis)) <= 0 ||
      read(socket_.get(), &got, sizeof got) != sizeof got) {
    socket_.Reset();  // A late answer must not be taken for that to the next question.
    return std::nullopt;
  }
  return got;
}

}  // namespace mb::cli
