// The whole C++ API of libmembroker: a header-only wrapper of the C API.

#pragma once

#include "membroker/base.hpp"
#include "membroker/buffer.hpp"
#include "membroker/client.hpp"
#include "membroker/events.hpp"
#include "membroker/failure.hpp"
#include "membroker/heap.hpp"
#include "membroker/interrupt.hpp"
#include "membroker/pool.hpp"
#include "membroker/shared.hpp"
#include "membroker/stream.hpp"
