#pragma once

#include <csignal>
#include <filesystem>

#include "tests/support/test_daemon.h"

namespace mb::test {

// Kills the daemon, and leaves the next one nothing to restore.
inline void KillAndForget(TestDaemon& daemon) {
  daemon.Stop(SIGKILL);
  std::filesystem::remove(daemon.socket() + ".journal");
}

}  // namespace mb::test
