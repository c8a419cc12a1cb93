#pragma once

// What the sources use of later versions of glibc and of Linux's headers. The portable build
// includes this before each C++ file, and links glibc_2_28.cpp.

#include <pthread.h>
#include <sys/syscall.h>

// A call this recent has the same number on every architecture.
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

// Without pthread_cond_clockwait, std::condition_variable converts each deadline to the wall clock.
// That overflows for a distant one, so that the wait ends at once and its caller spins.
#define _GLIBCXX_USE_PTHREAD_COND_CLOCKWAIT 1

#pragma GCC visibility push(hidden)
extern "C" {
pid_t gettid();
void closefrom(int first);
int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const timespec* deadline);
}
#pragma GCC visibility pop
