#include "common/os/files.h"

#include <dirent.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "common/base/text.h"
#include "common/os/unique_fd.h"

namespace mb {

absl::StatusOr<std::string> ReadFileStart(const std::string& path, size_t most) {
  const auto failure = [&path](int error) {
    return ErrnoError(error == ESRCH ? ENOENT : error, "cannot read " + Quote(path));
  };
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return failure(errno);
  std::string text(most, '\0');
  size_t size = 0;
  while (size < most) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), text.data() + size, most - size));
    if (count < 0) return failure(errno);
    if (count == 0) break;
    size += static_cast<size_t>(count);
  }
  text.resize(size);
  return text;
}

std::string ReadToEnd(int descriptor) {
  std::string text;
  for (std::array<char, 4096> chunk{};;) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(descriptor, chunk.data(), chunk.size()));
    if (count <= 0) return text;
    text.append(chunk.data(), count);
  }
}

std::set<std::string> ListFolder(const std::string& path) {
  std::set<std::string> names;
  DIR* const folder = opendir(path.c_str());
  if (folder == nullptr) return names;
  while (const dirent* entry = readdir(folder)) {
    const std::string name = entry->d_name;
    if (name != "." && name != "..") names.insert(name);
  }
  closedir(folder);
  return names;
}

std::string FolderOf(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "." : path.substr(0, std::max<size_t>(slash, 1));
}

}  // namespace mb
