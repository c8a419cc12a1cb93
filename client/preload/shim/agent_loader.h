#pragma once

#include "client/preload/interceptor.h"

namespace mb::preload {

// Loads libmembroker_agent.so from the shim's own folder and starts it, at the first call, and
// returns the agent. Null if that failed, which has been reported on stderr. Also null in a child
// that was forked since.
// Threads: any. The driver must be initialised.
Interceptor* LoadAgent();

// Whether LoadAgent has returned in this process or in the one that it was forked from.
bool AgentDecided();

// Whether LoadAgent has found that this process can never join its job, which has no cap. Its calls
// then go straight to the driver.
bool RunsUnbrokered();

// Calls the agent's FindCap, which needs neither the driver nor a started agent.
bool AskAgentForCap(const char* uuid, CapFigures* figures);

// Whether this process is a daemon that has inherited the shim, and is to be left alone.
bool InDaemon();

}  // namespace mb::preload
