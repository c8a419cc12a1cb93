// A preloaded library that wraps dlsym and passes each call on, as profilers and overlays do.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

void* dlsym(void* handle, const char* name) {
  static void* (*next)(void*, const char*);
  const char* versions[] = {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"};
  for (size_t i = 0; !next && i < sizeof versions / sizeof *versions; ++i) {
    next = (void* (*)(void*, const char*))dlvsym(RTLD_NEXT, "dlsym", versions[i]);
  }
  return next(handle, name);
}
