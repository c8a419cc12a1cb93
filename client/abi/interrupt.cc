// The C functions of membroker/interrupt.h: the check by which a thread gives up a wait.

#include "membroker/interrupt.h"

#include "client/connection/interrupt.h"

static_assert(sizeof(membroker_interrupt_check) == 16, "it has no struct_size, and cannot change");

membroker_interrupt_check membroker_set_interrupt_check(membroker_interrupt_check check) {
  const auto before = mb::connection::SetInterruptCheck({check.interrupted, check.user});
  return {before.interrupted, before.user};
}
