#pragma once

#include <dlfcn.h>

// The shim is loaded into every program of a container, whose glibc may be older than ours. Since
// 2.34 these functions have new versions, for want of which the loader would refuse to start any
// program at all. So the shim asks for the first versions. They are weak because an older glibc has
// them in libdl, which only a program that can reach the shim's hooks is sure to have loaded.

#if defined(__x86_64__)
#define MB_FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5")
#else
#define MB_FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.17")
#endif

MB_FIRST_VERSION(dladdr);
MB_FIRST_VERSION(dlerror);
MB_FIRST_VERSION(dlopen);
MB_FIRST_VERSION(dlvsym);
#undef MB_FIRST_VERSION

#pragma weak dladdr
#pragma weak dlerror
#pragma weak dlopen
#pragma weak dlvsym
