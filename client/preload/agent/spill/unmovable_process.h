#pragma once

#include <string>

#include "client/preload/agent/base/driver_api.h"

// The reasons for which none of a process's memory can move. Each function returns one in a few
// words, or an empty string.
namespace mb::preload {

// Those that hold for the process's whole life. It then keeps the driver's own allocations.
std::string WhyNeverMovable(const DriverApi& cuda, int devices);

// Those that may come at any time: something could use the memory without passing the launch gate.
// Threads: one at a time.
std::string WhyUnmovableNow(const Shim& shim);

}  // namespace mb::preload
