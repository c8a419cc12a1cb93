#include "common/os/user_id.h"

#include <pwd.h>

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/base/text.h"

namespace mb {

absl::StatusOr<uint32_t> FindUserId(const std::string& user) {
  if (uint32_t uid = 0; absl::SimpleAtoi(user, &uid)) return uid;
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> text(size_t{64} << 10);
  const int error = getpwnam_r(user.c_str(), &entry, text.data(), text.size(), &found);
  if (found != nullptr) return found->pw_uid;
  if (error != 0) return ErrnoError(error, "cannot look up the user " + Quote(user));
  return absl::InvalidArgumentError(absl::StrFormat(
      "there is no user %s on this machine; give a user's name or uid", Quote(user)));
}

}  // namespace mb
