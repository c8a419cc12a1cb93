// Asks whether the driver is loaded, as libraries do that use CUDA only if the program does.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

static void Look(const char* when) {
  printf("%s: %s\n", when, dlsym(RTLD_DEFAULT, "cuInit") ? "found" : "absent");
}

int main(void) {
  Look("at the start");
  if (!dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL)) return 1;
  Look("once it is loaded");
  return 0;
}
