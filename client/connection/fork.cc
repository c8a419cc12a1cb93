#include "client/connection/fork.h"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <vector>

namespace mb::connection {
namespace {

// A socket is closed without notice to this list, and the program may then get its number for a
// file of its own, so a socket is known by its inode too.
struct Socket {
  int fd;
  dev_t device;
  ino_t inode;

  bool IsOpen() const {
    struct stat now {};
    return fstat(fd, &now) == 0 && now.st_dev == device && now.st_ino == inode;
  }
};

struct ForkState {
  std::mutex mutex;
  std::vector<Socket> sockets;
  bool has_connected = false;
};

// Never destroyed, because the process may fork while it exits.
ForkState& State() {
  static auto* const state = new ForkState;
  return *state;
}

void BeforeFork() { State().mutex.lock(); }

void InParent() { State().mutex.unlock(); }

void InChild() {
  ForkState& state = State();
  for (const Socket& socket : state.sockets) {
    if (socket.IsOpen()) close(socket.fd);
  }
  state.sockets.clear();
  in_forked_child.store(state.has_connected, std::memory_order_relaxed);
  state.mutex.unlock();
}

[[gnu::constructor]] void WatchForks() { pthread_atfork(BeforeFork, InParent, InChild); }

}  // namespace

std::unique_lock<std::mutex> HoldOffFork() { return std::unique_lock(State().mutex); }

void CloseInChild(int socket, const std::unique_lock<std::mutex>& /*held*/) {
  ForkState& state = State();
  state.has_connected = true;
  struct stat identity {};
  if (fstat(socket, &identity) != 0) return;
  // A number is open once at a time, which bounds the list.
  std::erase_if(state.sockets, [&](const Socket& earlier) { return earlier.fd == socket; });
  state.sockets.push_back({socket, identity.st_dev, identity.st_ino});
}

}  // namespace mb::connection
