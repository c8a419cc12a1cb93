#include "client/cli/rpc/daemon_liveness.h"

#include <fcntl.h>
#include <unistd.h>

#include <thread>

#include "common/os/socket_path.h"
#include "common/os/unique_fd.h"

namespace mb::cli {

bool AwaitDaemon(const std::string& socket, Duration span) {
  const Instant deadline = After(SystemClock().Now(), span);
  while (!DaemonAnswers(socket)) {
    if (SystemClock().Now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(40));
  }
  return true;
}

// A killed daemon leaves its socket file behind. The next daemon removes that file, but only once
// it holds the instance lock. So no socket and no lock means a clean shutdown.
bool HasShutDown(const std::string& socket) {
  if (access(socket.c_str(), F_OK) == 0) return false;
  const UniqueFd lock(open(InstanceLockPath(socket).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct flock holder = {.l_type = F_WRLCK};
  return !lock || fcntl(lock.get(), F_GETLK, &holder) != 0 || holder.l_type != F_WRLCK;
}

}  // namespace mb::cli
