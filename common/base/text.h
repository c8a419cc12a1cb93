#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"

// Helpers for putting untrusted text and errno values into messages.
namespace mb {

// `text` as valid UTF-8 on one line. Control characters, which could drive a terminal or forge a
// log line, and bytes that are not UTF-8 become `\xNN`.
std::string Printable(std::string_view text);

// Printable(text) in single quotes, shortened if it is long, for naming a value in a message.
std::string Quote(std::string_view text);

// "`action`: No such file or directory", with a code that suits `error`.
absl::Status ErrnoError(int error, const std::string& action);

}  // namespace mb
