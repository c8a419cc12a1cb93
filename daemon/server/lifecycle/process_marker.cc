#include "daemon/server/lifecycle/process_marker.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/text.h"
#include "common/os/files.h"

namespace mb::server {
namespace {

namespace fs = std::filesystem;

// The name of a memfd may have 249 bytes.
constexpr size_t kMostPathBytes = 230;

fs::path CanonicalFolderOf(const std::string& socket) {
  std::error_code missing;
  return fs::canonical(FolderOf(socket), missing);
}

std::string MarkName(const std::string& socket) {
  const std::string path = CanonicalFolderOf(socket) / fs::path(socket).filename();
  return "membrokerd " + path.substr(path.size() - std::min(path.size(), kMostPathBytes));
}

// Where a link in /proc leads, without the note that the file has been deleted. Empty if unknown.
std::string ProcLinkTarget(const fs::path& link) {
  std::error_code unreadable;
  const std::string target = fs::read_symlink(link, unreadable);
  return std::string(absl::StripSuffix(target, " (deleted)"));
}

// Whatever can still be listed, since a process may end at any time.
std::vector<fs::path> ProcEntries(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code gone;
  for (fs::directory_iterator entry(folder, gone), end; !gone && entry != end;
       entry.increment(gone)) {
    entries.push_back(entry->path());
  }
  return entries;
}

std::optional<uid_t> RealUserOf(const fs::path& process) {
  std::ifstream status(process / "status");
  for (std::string line; std::getline(status, line);) {
    if (!line.starts_with("Uid:\t")) continue;
    uid_t uid = 0;
    if (absl::SimpleAtoi(line.substr(5, line.find('\t', 5) - 5), &uid)) return uid;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<UniqueFd> MarkProcess(const std::string& socket) {
  UniqueFd mark(memfd_create(MarkName(socket).c_str(), MFD_CLOEXEC));
  if (!mark) return ErrnoError(errno, "cannot mark this process as the daemon of " + Quote(socket));
  return mark;
}

std::optional<pid_t> FindMarkedProcess(const std::string& socket) {
  const fs::path folder = CanonicalFolderOf(socket);
  struct stat about {};
  if (stat(folder.c_str(), &about) != 0) return std::nullopt;
  const std::string mark = "/memfd:" + MarkName(socket);
  const fs::path self = ProcLinkTarget("/proc/self");
  const fs::path program = fs::path(ProcLinkTarget("/proc/self/exe")).filename();

  for (const fs::path& process : ProcEntries("/proc")) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(process.filename().string(), &pid) || process.filename() == self)
      continue;
    // A user could otherwise hand a forged mark to a setuid program, which then runs as root.
    if (fs::path(ProcLinkTarget(process / "exe")).filename() != program) continue;
    const std::optional<uid_t> user = RealUserOf(process);
    if (user != geteuid() && user != 0U && user != about.st_uid) continue;
    std::error_code unreachable;
    if (!fs::equivalent(process / "root" / folder.relative_path(), folder, unreachable)) continue;
    for (const fs::path& descriptor : ProcEntries(process / "fd")) {
      if (ProcLinkTarget(descriptor) == mark) return pid;
    }
  }
  return std::nullopt;
}

}  // namespace mb::server
