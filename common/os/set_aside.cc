#include "common/os/set_aside.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstdio>

#include "common/base/text.h"

namespace mb {

absl::StatusOr<std::string> SetAside(const std::string& path) {
  for (int n = 1;; ++n) {
    std::string aside = path + ".old-" + std::to_string(n);
    if (struct stat taken{}; lstat(aside.c_str(), &taken) == 0) continue;
    if (std::rename(path.c_str(), aside.c_str()) == 0) return aside;
    return ErrnoError(errno, "cannot set aside " + Quote(path));
  }
}

}  // namespace mb
