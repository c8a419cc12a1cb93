#include "daemon/state/state_store.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "common/os/socket_path.h"
#include "daemon/base/state_file.h"
#include "daemon/state/file_identity.h"

namespace mb::state {
namespace {

// Above what the most domains take with every setting.
constexpr size_t kMaxStoredBytes = size_t{256} << 20;

// Empty unless the variable holds an absolute path.
std::string FolderIn(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value == '/' ? value : "";
}

// However they are written: /var/run is /run.
bool IsSamePath(const std::string& one, const std::string& other) {
  std::error_code error;
  const std::filesystem::path resolved = std::filesystem::weakly_canonical(one, error);
  return one == other || (!error && resolved == std::filesystem::weakly_canonical(other, error));
}

std::string StateFolder(const std::string& socket) {
  // systemd lists several folders with colons.
  const std::string given = FolderIn("STATE_DIRECTORY");
  if (!given.empty()) return given.substr(0, given.find(':'));
  if (IsSamePath(socket, kSystemSocket)) return "/var/lib/membroker";
  if (IsSamePath(socket, OwnSocketPath())) {
    std::string base = FolderIn("XDG_STATE_HOME");
    if (base.empty() && !FolderIn("HOME").empty()) base = FolderIn("HOME") + "/.local/state";
    // Under `sudo -u`, or in a container, these variables may name another user's folder.
    if (!base.empty() && (access(base.c_str(), X_OK) == 0 || errno == ENOENT)) {
      return base + "/membroker";
    }
  }
  return FolderOf(socket);
}

bool IsAbsent(const std::string& path) {
  struct stat about {};
  return lstat(path.c_str(), &about) != 0 && (errno == ENOENT || errno == ENOTDIR);
}

}  // namespace

std::string StateFilePath(const std::string& named, const std::string& socket) {
  return absl::StrCat(named.empty() ? StateFolder(socket) : named, "/",
                      socket.substr(socket.rfind('/') + 1), ".state");
}

absl::Status StateStore::Load() {
  if (IsAbsent(path_)) return absl::OkStatus();
  // The limits count even if the folder is read-only, or if another daemon has the file, as a
  // user's daemon on another node does when their home folder is shared.
  const bool another_daemons = absl::IsAlreadyExists(Lock());

  const auto unusable = [](absl::string_view fault) {
    return absl::DataLossError(absl::StrCat(
        fault,
        "; the limits that it holds would be lost, so restore it, or move it away to start with "
        "the configuration alone"));
  };
  const absl::StatusOr<std::string> bytes = ReadStateFile(path_, kMaxStoredBytes);
  if (!bytes.ok()) return unusable(bytes.status().message());
  absl::StatusOr<StoredState> decoded = DecodeStoredState(*bytes);
  if (!decoded.ok()) return unusable(absl::StrCat(Quote(path_), " ", decoded.status().message()));
  owns_file_ = !another_daemons;
  copy_ = state_ = *std::move(decoded);
  return absl::OkStatus();
}

void StateStore::Change(Edit edit) {
  edit(state_);
  const std::lock_guard lock(mutex_);
  edits_.push_back(std::move(edit));
}

void StateStore::Sync(Done done) {
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(done));
  }
  writer_.Push([this] { WriteBatch(); });
}

absl::Status StateStore::Lock() {
  const std::string path = path_ + ".lock";
  // A lock on a file that has been deleted keeps no other daemon out.
  if (lock_ && FileIdentity::Of(lock_.get()).IsAt(path)) return absl::OkStatus();
  UniqueFd lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) return ErrnoError(errno, "cannot open " + Quote(path));
  if (struct flock whole = {.l_type = F_WRLCK}; fcntl(lock.get(), F_SETLK, &whole) != 0) {
    if (errno != EAGAIN && errno != EACCES) return ErrnoError(errno, "cannot lock " + Quote(path));
    return absl::AlreadyExistsError("another membrokerd keeps its state in " + Quote(path_) +
                                    "; give each a --state-dir of its own");
  }
  lock_ = std::move(lock);
  return absl::OkStatus();
}

absl::Status StateStore::Write() {
  MB_RETURN_IF_ERROR(MakeFolders(FolderOf(path_)));
  MB_RETURN_IF_ERROR(Lock());
  if (!owns_file_ && !IsAbsent(path_)) {
    return absl::FailedPreconditionError(
        Quote(path_) + " may hold another daemon's changes, so it is kept; restart this daemon");
  }
  owns_file_ = true;
  const std::string bytes = EncodeStoredState(copy_);
  if (bytes.size() > kMaxStoredBytes) {
    return absl::OutOfRangeError(absl::StrCat("the state is above its limit of ",
                                              FormatBytes(Bytes(kMaxStoredBytes)),
                                              "; remove some domains"));
  }
  return ReplaceFile(path_, bytes, Durability::kSurvivesReboot).status();
}

// Whatever came during one write goes into the next, together.
void StateStore::WriteBatch() {
  std::unique_lock lock(mutex_);
  if (waiting_.empty()) return;
  const std::vector<Edit> edits = std::exchange(edits_, {});
  std::vector<Done> waiting = std::exchange(waiting_, {});
  lock.unlock();

  for (const Edit& edit : edits) edit(copy_);
  const absl::Status result = unwritten_ || !edits.empty() ? Write() : absl::OkStatus();
  unwritten_ = !result.ok();
  // Moved, so that what they hold is let go of on the caller's thread.
  post_([waiting = std::move(waiting), result] {
    for (const Done& done : waiting) done(result);
  });
}

}  // namespace mb::state
