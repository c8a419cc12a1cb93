#include "client/cli/admin/subject.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cli/base/flags.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {

absl::StatusOr<v1::Subject> ReadSubject(const std::string& text) {
  v1::Subject subject;
  const absl::string_view digits = absl::StripPrefix(text, "-");
  if (digits.empty() || !std::all_of(digits.begin(), digits.end(), absl::ascii_isdigit)) {
    MB_ASSIGN_OR_RETURN(*subject.mutable_domain(),
                        DomainName(std::string(absl::StripSuffix(text, "/"))));
    return subject;
  }
  int32_t pid = 0;
  if (!absl::SimpleAtoi(text, &pid) || pid <= 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(text), " is not a pid; give one from `membroker status`, or a domain"));
  }
  subject.set_pid(pid);
  return subject;
}

}  // namespace mb::cli
