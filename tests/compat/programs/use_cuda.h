#pragma once

// What each of the suite's programs does with CUDA, and prints. use_cuda.py does the same.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef LINKED
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuMemAlloc_v2(unsigned long long* address, size_t size);
#define DRIVER(name, ...) name
#else
// As the CUDA runtime finds the driver's functions.
static inline void* FindInDriver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver ? dlsym(driver, name) : NULL;
  if (!function) {
    fprintf(stderr, "%s\n", dlerror());
    exit(1);
  }
  return function;
}
#define DRIVER(name, ...) ((int (*)(__VA_ARGS__))FindInDriver(#name))
#endif

static inline const char* Allocate(size_t mib) {
  unsigned long long address = 0;
  const int result = DRIVER(cuMemAlloc_v2, unsigned long long*, size_t)(&address, mib << 20);
  return result == 0 ? "granted" : result == 2 ? "refused" : "failed";
}

static inline void UseCuda(void) {
  void* context = NULL;
  printf("cuInit: %d\n", DRIVER(cuInit, unsigned)(0));
  printf("context: %d\n", DRIVER(cuDevicePrimaryCtxRetain, void**, int)(&context, 0));
  DRIVER(cuCtxSetCurrent, void*)(context);
  printf("within the cap: %s\n", Allocate(16));
  printf("beyond the cap: %s\n", Allocate(2048));
  fflush(stdout);
}
