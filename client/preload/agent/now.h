#pragma once

#include "common/clock.h"

namespace mb::preload {

inline Instant Now() { return SystemClock().Now(); }

}  // namespace mb::preload
