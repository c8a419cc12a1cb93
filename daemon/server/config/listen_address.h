#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace mb::server {

// The HOST:PORT on which the metrics server accepts TCP connections.
struct ListenAddress {
  std::string host;   // A name or an IP address, without brackets. Empty means every address.
  uint16_t port = 0;  // Zero lets the system choose.

  std::string ToString() const;
  bool operator==(const ListenAddress&) const = default;
};

// Parses `127.0.0.1:9464`, `[::1]:9464`, `localhost:9464` or `:9464`. It does not resolve names.
absl::StatusOr<ListenAddress> ParseListenAddress(const std::string& text);

}  // namespace mb::server
