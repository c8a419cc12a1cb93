#include "daemon/server/config/listen_address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace mb::server {
namespace {

bool IsIpv6Address(const std::string& host) {
  in6_addr address{};
  return host.find('\0') == std::string::npos && inet_pton(AF_INET6, host.c_str(), &address) == 1;
}

bool IsNameOrIpv4Address(const std::string& host) {
  constexpr size_t kLongestName = 253;
  if (host.find_first_not_of("0123456789.") == std::string::npos) {
    in_addr address{};
    return inet_pton(AF_INET, host.c_str(), &address) == 1;
  }
  return host.size() <= kLongestName && std::all_of(host.begin(), host.end(), [](char letter) {
           return absl::ascii_isalnum(letter) || letter == '.' || letter == '-' || letter == '_';
         });
}

}  // namespace

std::string ListenAddress::ToString() const {
  return absl::StrCat(host.find(':') == std::string::npos ? host : "[" + host + "]", ":", port);
}

absl::StatusOr<ListenAddress> ParseListenAddress(const std::string& text) {
  if (const size_t colon = text.rfind(':'); colon != std::string::npos) {
    ListenAddress address{text.substr(0, colon)};
    std::string& host = address.host;
    const bool bracketed = host.starts_with('[') && host.ends_with(']');
    if (bracketed) host = host.substr(1, host.size() - 2);
    const char* end = text.data() + text.size();
    const std::from_chars_result port = std::from_chars(text.data() + colon + 1, end, address.port);
    if (port.ec == std::errc() && port.ptr == end &&
        (bracketed ? IsIpv6Address(host) : host.empty() || IsNameOrIpv4Address(host))) {
      return address;
    }
  }
  return absl::InvalidArgumentError(
      "this must be HOST:PORT with a port up to 65535, such as 127.0.0.1:9464, or :9464 for every "
      "address");
}

}  // namespace mb::server
