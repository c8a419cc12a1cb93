// The whole C API of libmembroker.

#ifndef MEMBROKER_MEMBROKER_H_
#define MEMBROKER_MEMBROKER_H_

#include "membroker/base.h"
#include "membroker/buffer.h"
#include "membroker/client.h"
#include "membroker/events.h"
#include "membroker/failure.h"
#include "membroker/heap.h"
#include "membroker/interrupt.h"
#include "membroker/pool.h"
#include "membroker/shared.h"
#include "membroker/stream.h"

#endif  // MEMBROKER_MEMBROKER_H_
