#include "common/base/text.h"

#include <cerrno>
#include <system_error>

#include "absl/strings/str_format.h"
#include "common/base/utf8.h"

namespace mb {
namespace {

// The length of the printable character that starts `text`, or 0 if it is anything else.
size_t PrintableLength(std::string_view text) {
  const auto [code, length] = FirstCharacter(text);
  const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool alters_layout =
      (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return control || alters_layout ? 0 : length;
}

absl::StatusCode CodeFor(int error) {
  switch (error) {
    case ENOENT:
      return absl::StatusCode::kNotFound;
    case EACCES:
    case EPERM:
      return absl::StatusCode::kPermissionDenied;
    case ENOMEM:
      return absl::StatusCode::kResourceExhausted;
    case ECONNREFUSED:
    case ECONNRESET:
    case EPIPE:
      return absl::StatusCode::kUnavailable;
    default:
      return absl::StatusCode::kFailedPrecondition;
  }
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length == 0) absl::StrAppendFormat(&out, "\\x%02x", static_cast<unsigned char>(text[0]));
    out += text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return out;
}

std::string Quote(std::string_view text) {
  constexpr size_t kMost = 256;
  return "'" + Printable(text.substr(0, kMost)) + (text.size() > kMost ? "...'" : "'");
}

absl::Status ErrnoError(int error, const std::string& action) {
  const char* remedy =
      error == EMFILE ? "; no descriptors are left, so raise the limit (ulimit -n)" : "";
  return {CodeFor(error), action + ": " + std::generic_category().message(error) + remedy};
}

}  // namespace mb
