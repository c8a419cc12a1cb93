#pragma once

#include "common/base/clock.h"

namespace mb::preload {

// The present time on the monotonic clock, by a short name for the agent's many deadlines.
inline Instant Now() { return SystemClock().Now(); }

}  // namespace mb::preload
