#include "client/trace/protected_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/os/unique_fd.h"

namespace mb::trace {
namespace {

namespace fs = std::filesystem;

struct Signature {
  std::string_view start;
  const char* what;
};

// How every version of these files begins.
constexpr std::array<Signature, 4> kSignatures = {{
    {"MBRKRING", "a daemon's ring of events"},
    {"MBJOURNL", "a daemon's journal"},
    {"membroker-state ", "a daemon's stored domains"},
    {"membroker leases ", "the device plugin's leases"},
}};

// Null if the file may be replaced.
const char* DescribeProtected(const std::string& path) {
  std::error_code ignored;
  if (fs::is_socket(path, ignored)) return "a socket";
  if (!fs::is_regular_file(path, ignored)) return nullptr;

  if (const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC)); file) {
    std::array<char, 32> start{};
    if (read(file.get(), start.data(), start.size()) > 0) {
      for (const auto& [signature, what] : kSignatures) {
        if (std::string_view(start.data(), start.size()).starts_with(signature)) return what;
      }
    }
    struct flock whole = {.l_type = F_RDLCK};
    if (fcntl(file.get(), F_GETLK, &whole) == 0 && whole.l_type != F_UNLCK) {
      return "locked by a running process";
    }
  }
  // These have no signature, and the first is locked only for moments.
  const fs::path real = fs::canonical(path, ignored);
  if (real.extension() == ".start" && fs::is_socket(real.parent_path() / real.stem(), ignored)) {
    return "a daemon's lock";
  }
  return real.filename() == "membrokerd.log" ? "a daemon's log" : nullptr;
}

}  // namespace

absl::Status CheckReplaceable(const std::string& path) {
  const char* what = DescribeProtected(path);
  if (what == nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("cannot write ", Quote(path), ": it is ", what, "; name another file"));
}

}  // namespace mb::trace
