#pragma once

#include "client/cli/run/shim_environment.h"
#include "membroker/client.hpp"

// JAX and TensorFlow take most of the memory that they see as they start. Under a cap that is their
// own share. Without one it is the whole GPU, for which they would wait, so they are told to grow
// on demand instead.
namespace mb::cli {

// Whether a `max` keeps the client below the budget on every device that it may use. May throw
// membroker::Error.
bool IsCapped(const membroker::Client& client);

// The changes to the frameworks' variables. A framework that the user's environment configures is
// left alone. What an enclosing `run` or `env` has set is decided anew.
EnvVariables FrameworkDefaults(bool capped);

}  // namespace mb::cli
