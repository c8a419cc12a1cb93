#include "common/os/processes.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/os/files.h"
#include "common/os/unique_fd.h"

namespace mb {

// The file begins "PID (NAME) STATE PARENT", and the name may hold any character.
ProcessInfo ReadProcess(pid_t pid) {
  const std::string stat = ReadProcessFile(pid, "stat");
  const size_t open = stat.find('(');
  const size_t close = stat.rfind(") ");
  ProcessInfo process{.pid = pid};
  if (open == std::string::npos || close == std::string::npos) return process;
  process.name = stat.substr(open + 1, close - open - 1);
  const std::pair<std::string, std::string> fields = absl::StrSplit(stat.substr(close + 2), ' ');
  if (!absl::SimpleAtoi(fields.second, &process.parent)) process.parent = 0;
  process.stopped = fields.first == "T" || fields.first == "t";
  return process;
}

std::vector<ProcessInfo> ListChildren(pid_t parent) {
  std::vector<ProcessInfo> children;
  for (const std::string& name : ListFolder("/proc")) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(name, &pid)) continue;
    if (ProcessInfo process = ReadProcess(pid); process.parent == parent) {
      children.push_back(std::move(process));
    }
  }
  return children;
}

UniqueFd OpenProcess(pid_t pid) {
  return UniqueFd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
}

std::string ReadProcessFile(pid_t pid, const char* name) {
  const UniqueFd file(open(absl::StrCat("/proc/", pid, "/", name).c_str(), O_RDONLY | O_CLOEXEC));
  return file ? ReadToEnd(file.get()) : "";
}

bool InFirstPidNamespace() {
  constexpr ino_t kFirst = 0xeffffffc;  // PROC_PID_INIT_INO
  struct stat own {};
  return stat("/proc/self/ns/pid", &own) == 0 && own.st_ino == kFirst;
}

}  // namespace mb
