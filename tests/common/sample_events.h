#pragma once

#include <random>

#include "common/events/event.h"

namespace mb::test {

// A record of device 3 with every field present, and no two numbers alike.
Event FullEvent();

// A record of device 3 whose fields are each present or not, and often zero, huge or unknown.
Event RandomEvent(std::mt19937_64& random);

}  // namespace mb::test
