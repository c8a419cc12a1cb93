#include "common/os/threads.h"

#include <pthread.h>

#include <string>
#include <system_error>
#include <thread>
#include <utility>

namespace mb {

ScopedSignalBlock::ScopedSignalBlock() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before_);
}

ScopedSignalBlock::~ScopedSignalBlock() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

absl::Status StartThread(const char* name, std::function<void()> work) {
  const ScopedSignalBlock block;
  try {
    std::thread([name, work = std::move(work)] {
      pthread_setname_np(pthread_self(), name);
      work();
    }).detach();
    return absl::OkStatus();
  } catch (const std::system_error& error) {
    return absl::OutOfRangeError("cannot start a thread (" + error.code().message() +
                                 "); raise the limit on processes (ulimit -u, pids.max) or on "
                                 "address space (ulimit -v)");
  }
}

}  // namespace mb
