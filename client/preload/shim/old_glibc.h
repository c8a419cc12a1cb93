#pragma once

#include <dlfcn.h>

// Lets the shim load in a container whose glibc is older than the one that it was built with. glibc
// 2.34 gave the functions below new symbol versions. If the shim needed those, an older loader
// would refuse to start any program at all, so the shim asks for the first versions. The references
// are weak because an older glibc has these functions in libdl, which only a program that can reach
// the shim's hooks is sure to have loaded.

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
