#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "membroker/v1/broker.pb.h"
#include "proto/convert.h"

namespace mb {

// The versions of the protocol that this build speaks, as a client and as a daemon.
// docs/restarts.md says what each brought. Raise kOldestProtocol only when an older peer can no
// longer be served.
inline constexpr uint32_t kOldestProtocol = 1;
inline constexpr uint32_t kNewestProtocol = 2;

inline v1::Protocols OwnProtocols() {
  v1::Protocols own;
  own.set_oldest(kOldestProtocol);
  own.set_newest(kNewestProtocol);
  return own;
}

// OK if the two have a version in common. `daemon_version` is for the message.
inline absl::Status CheckProtocols(const v1::Protocols& client, const v1::Protocols& daemon,
                                   const std::string& daemon_version) {
  const auto stated = [](uint32_t version) { return version == 0 ? 1 : version; };
  const auto range = [&](const v1::Protocols& side) {
    const uint32_t oldest = stated(side.oldest());
    const uint32_t newest = stated(side.newest());
    return oldest == newest ? absl::StrFormat("version %d", oldest)
                            : absl::StrFormat("versions %d to %d", oldest, newest);
  };
  const bool client_behind = stated(client.newest()) < stated(daemon.oldest());
  if (!client_behind && stated(client.oldest()) <= stated(daemon.newest())) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "this client speaks %s of the protocol, and membrokerd %s speaks %s; update %s",
      range(client), daemon_version, range(daemon),
      client_behind ? "the client's libmembroker" : "and restart membrokerd"));
}

}  // namespace mb
