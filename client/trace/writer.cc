#include "client/trace/writer.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "client/trace/protected_files.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::trace {
namespace {

constexpr size_t kBuffered = 64 << 10;

// Opens an empty file and locks it. AlreadyExists if the name is taken.
absl::StatusOr<UniqueFd> OpenEmpty(const std::string& path, IfTaken if_taken) {
  const bool replace = if_taken == IfTaken::kReplace;
  if (replace) MB_RETURN_IF_ERROR(CheckReplaceable(path));
  const std::string action = "cannot create the trace " + Quote(path);
  struct stat info {};
  // Another user's trace cannot even be opened.
  if (!replace && stat(path.c_str(), &info) == 0 && S_ISREG(info.st_mode) &&
      (info.st_size > 0 || access(path.c_str(), W_OK) != 0 || !CheckReplaceable(path).ok())) {
    return absl::AlreadyExistsError(action);
  }
  UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file || fstat(file.get(), &info) != 0) return ErrnoError(errno, action);
  if (S_ISCHR(info.st_mode)) return file;
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::AlreadyExistsError(action +
                                    ": another recording is writing it; name another file");
  }
  if (!S_ISREG(info.st_mode)) return file;
  if (replace && ftruncate(file.get(), 0) != 0) return ErrnoError(errno, action);
  // Another writer may have come and gone before the lock was taken.
  if (lseek(file.get(), 0, SEEK_END) > 0) return absl::AlreadyExistsError(action);
  return file;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Writer>> Writer::Create(const std::string& path, IfTaken if_taken) {
  std::string name = path;
  absl::StatusOr<UniqueFd> file = OpenEmpty(name, if_taken);
  for (int number = 2; if_taken == IfTaken::kAddNumber && absl::IsAlreadyExists(file.status());
       ++number) {
    name = absl::StrCat(path, ".", number);
    file = OpenEmpty(name, if_taken);
  }
  MB_RETURN_IF_ERROR(file.status());
  auto writer = std::make_unique<Writer>(*std::move(file), name);
  MB_RETURN_IF_ERROR(writer->Flush());
  return writer;
}

Writer::~Writer() {
  Flush().IgnoreError();
  // Closing would leave the lock with any child that was forked meanwhile.
  flock(file_.get(), LOCK_UN);
}

void Writer::Allocated(const void* block, uint64_t bytes, const void* stream) {
  if (block != nullptr) AddRow("alloc", live_[block] = {++last_id_, bytes, stream}, stream);
}

void Writer::Freed(const void* block, const void* stream) {
  if (const auto entry = live_.extract(block)) AddRow("free", entry.mapped(), stream);
}

void Writer::Freed(const void* block) {
  if (const auto found = live_.find(block); found != live_.end()) {
    Freed(block, found->second.stream);
  }
}

void Writer::AddRow(const char* op, const Block& block, const void* stream) {
  const uint64_t number = streams_.try_emplace(stream, streams_.size()).first->second;
  absl::StrAppend(&rows_, op, ",", block.id, ",", block.bytes, ",", number, "\n");
  if (rows_.size() >= kBuffered) Flush().IgnoreError();
}

absl::Status Writer::Flush() {
  for (std::string_view rest = rows_; status_.ok() && !rest.empty();) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(file_.get(), rest.data(), rest.size()));
    if (written < 0) {
      status_ = ErrnoError(errno, "cannot write the trace " + Quote(path_));
    } else {
      rest.remove_prefix(written);
    }
  }
  rows_.clear();
  return status_;
}

}  // namespace mb::trace
