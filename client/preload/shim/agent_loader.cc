#include "client/preload/shim/agent_loader.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdio>
#include <cstring>

#include "client/preload/shim/driver_symbols.h"
#include "client/preload/shim/old_glibc.h"

namespace mb::preload {
namespace {

std::atomic<Interceptor*> loaded_agent;
std::atomic<bool> decided;
std::atomic<bool> watching_forks;
std::atomic<bool> complained;

// A child has none of the agent's threads, and the driver does not work there either.
void ForgetAgent() {
  loaded_agent = nullptr;
  decided = true;
}

bool IsGlobal(const char* symbol) { return NextDlsym()(RTLD_DEFAULT, symbol) != nullptr; }

// Whether the agent must prefer its own libraries to the program's exports. That is only safe with
// libc's malloc: the agent would free with libc's what libc got from the program's.
bool BindsDeeply() {
  if (!IsGlobal("grpc_init") && !IsGlobal("gpr_malloc") &&
      !IsGlobal("_ZN6google8protobuf23ShutdownProtobufLibraryEv")) {
    return false;
  }
  void* libc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);
  return libc != nullptr && NextDlsym()(libc, "malloc") == NextDlsym()(RTLD_DEFAULT, "malloc");
}

StartAgent OpenAgent() {
  Dl_info shim{};
  dladdr(reinterpret_cast<void*>(&LoadAgent), &shim);
  const char* slash = strrchr(shim.dli_fname, '/');
  const int folder = slash == nullptr ? 0 : static_cast<int>(slash + 1 - shim.dli_fname);
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%.*slibmembroker_agent.so", folder, shim.dli_fname);

  // Bound now, so that nothing which the program loads later can stand in for the agent's symbols.
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL | (BindsDeeply() ? RTLD_DEEPBIND : 0));
  void* start = library == nullptr ? nullptr : NextDlsym()(library, kStartAgent);
  if (start == nullptr && !complained.exchange(true)) {
    dprintf(STDERR_FILENO,
            "membroker: CUDA is disabled in this process, because the agent cannot be loaded (%s); "
            "install it beside %s, and use as new a glibc and C++ runtime as it was built with\n",
            dlerror(), shim.dli_fname);
  }
  return reinterpret_cast<StartAgent>(start);
}

}  // namespace

// Takes no lock, since a caller may hold the loader's. Racing threads meet in the agent.
Interceptor* LoadAgent() {
  if (!decided) {
    if (!watching_forks.exchange(true)) pthread_atfork(nullptr, nullptr, ForgetAgent);
    if (const StartAgent start = OpenAgent()) loaded_agent = start(FindInDriver);
    decided = true;
  }
  return loaded_agent;
}

bool AgentDecided() { return decided; }

}  // namespace mb::preload
