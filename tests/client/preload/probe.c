// A program that can do without CUDA, and looks whether it is there.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int main(void) {
  printf("cuInit %d nvmlDeviceGetMemoryInfo %d\n", dlsym(RTLD_DEFAULT, "cuInit") != NULL,
         dlsym(RTLD_DEFAULT, "nvmlDeviceGetMemoryInfo") != NULL);
}
