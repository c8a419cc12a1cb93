#pragma once

#include <fcntl.h>

namespace mb {

// Opens /dev/null in place of each closed standard stream. Else a socket or file could take the
// stream's number, and be sent its text. Call it first in main.
inline void ReserveStandardStreams() {
  for (int stream = 0; stream <= 2; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY | O_CLOEXEC);
  }
}

}  // namespace mb
