#pragma once

#include <cstdint>
#include <optional>

namespace mb::bench {

// How many driver calls this process has made, in any thread, since this function was first called.
// NVIDIA's CUPTI counts them, which slows each down for good. Nothing if CUPTI is not installed.
std::optional<uint64_t> DriverCalls();

}  // namespace mb::bench
