#pragma once

#include "common/base/clock.h"

namespace mb::preload {

inline Instant Now() { return SystemClock().Now(); }

}  // namespace mb::preload
