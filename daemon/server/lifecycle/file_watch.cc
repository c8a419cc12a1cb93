#include "daemon/server/lifecycle/file_watch.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "daemon/base/log.h"

namespace mb::server {
namespace {

constexpr Duration kFileCheckPeriod = std::chrono::milliseconds(500);

}  // namespace

void FileWatch::Start() {
  loop_.PostAfter(kFileCheckPeriod, [this] {
    for (Entry& entry : repairs_) {
      if (!EnsureLock()) break;
      const absl::Status problem = entry.repair();
      if (std::exchange(entry.logged, problem) == problem || problem.ok()) continue;
      LogError(absl::StrCat("a lost file cannot be made again: ", problem.message()));
    }
    Start();
  });
}

bool FileWatch::EnsureLock() {
  if (!displaced_.ok()) return false;
  if (claim_.HasLock()) return true;
  const absl::Status problem = claim_.Relock();
  if (absl::IsAlreadyExists(problem)) {
    displaced_ = problem;
    loop_.Post([this] { on_displaced_(displaced_); });
  } else if (std::exchange(lock_problem_, problem) != problem && !problem.ok()) {
    LogError(absl::StrCat("the daemon's files are lost: ", problem.message(),
                          "; until that folder is back or the daemon is restarted, it serves only "
                          "the clients that are connected, and keeps no journal"));
  }
  return problem.ok();
}

void LogRestoredFile(const std::string& path) {
  LogWarning(Quote(path) + " was deleted or replaced, and has been made again");
}

}  // namespace mb::server
