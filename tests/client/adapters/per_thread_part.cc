// The one file of per_thread_test that is built with per-thread default streams.

#include "membroker/adapters/default_stream.hpp"
