#include "cmake/glibc_2_28.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <ctime>

namespace {

// glibc's own, from 2.30. It is looked up now because dlsym takes the loader's lock.
const auto glibc_clockwait = [] {
  void* function = dlsym(RTLD_DEFAULT, "pthread_cond_clockwait");
  if (function == nullptr) dlerror();  // The failure is ours, not the program's.
  return reinterpret_cast<decltype(&pthread_cond_clockwait)>(function);
}();

}  // namespace

pid_t gettid() { return static_cast<pid_t>(syscall(SYS_gettid)); }

void closefrom(int first) {
  if (syscall(SYS_close_range, first, ~0U, 0) == 0) return;
  // Linux before 5.9.
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  for (rlim_t descriptor = first; descriptor < limit.rlim_cur; ++descriptor) {
    close(static_cast<int>(descriptor));
  }
}

// Before 2.32, glibc's own refuses AT_SYMLINK_NOFOLLOW, which the system call does not have.
int fchmodat(int folder, const char* path, mode_t mode, int flags) noexcept {
  if (flags == 0) return static_cast<int>(syscall(SYS_fchmodat, folder, path, mode));
  const int file = openat(folder, path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
  if (file < 0) return -1;
  char name[32];
  snprintf(name, sizeof name, "/proc/self/fd/%d", file);
  struct stat status {};
  int error = fstat(file, &status) == 0 ? 0 : errno;
  if (S_ISLNK(status.st_mode)) error = EOPNOTSUPP;
  if (error == 0 && chmod(name, mode) != 0) error = errno;
  close(file);
  if (error != 0) errno = error;
  return error == 0 ? 0 : -1;
}

// Before glibc 2.30 a wait is by the wall clock, so it is longer if that is set back meanwhile. It
// may also end early, but libstdc++ asks `clock` itself whether the time is up.
int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const timespec* deadline) {
  if (glibc_clockwait != nullptr) return glibc_clockwait(condition, mutex, clock, deadline);
  constexpr int64_t kSecond = 1'000'000'000;
  constexpr time_t kDay = 24 * 60 * 60;
  timespec now{}, wall{};
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &wall);
  const time_t seconds = std::clamp(deadline->tv_sec - now.tv_sec, -kDay, kDay);
  const int64_t end =
      (wall.tv_sec + seconds) * kSecond + wall.tv_nsec + deadline->tv_nsec - now.tv_nsec;
  const timespec wall_deadline{end / kSecond, end % kSecond};
  return pthread_cond_timedwait(condition, mutex, &wall_deadline);
}
