#pragma once

#include <fcntl.h>

namespace mb {

// Opens /dev/null in place of each of stdin, stdout and stderr that is closed. Otherwise a socket
// or file could get that descriptor's number, and receive text meant for the terminal. Call it
// first in main.
inline void ReserveStandardStreams() {
  for (int stream = 0; stream <= 2; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY | O_CLOEXEC);
  }
}

}  // namespace mb
