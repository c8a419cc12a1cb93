#pragma once

#include "common/base/clock.h"

namespace mb::preload {

// Notices Ctrl-C during a wait. A program's own handler, such as Python's, only takes a note that
// it acts on once the allocation has returned. So while any watch exists, SIGINT passes through
// here on its way to that handler. A SIGINT that is ignored or kills is left alone. Threads: any.
class InterruptWatch {
 public:
  InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch();

  // To be called throughout the wait, since the program may change its handler at any time.
  void Arm();

  // Stays true for a second after the signal, since a framework that is refused asks again.
  static bool Interrupted();
};

}  // namespace mb::preload
