#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

#include "daemon/core/api/messages.h"

// How shared buffers are named. Names are not global: each user and each listener has its own set.
namespace mb::core {

// The owner of one set of shared buffer names: a user of the main socket, or a listener (a domain's
// own socket for containers). All peers of a listener share one set, because a container chooses
// its own uids.
struct NameOwner {
  std::string listener;  // The listener's domain. Empty for a user.
  uint32_t uid = 0;      // Zero for a listener.

  static NameOwner Of(const std::string& listener, uint32_t uid) {
    return {listener, listener.empty() ? uid : 0};
  }
  static NameOwner Of(const Peer& peer) { return Of(peer.listener_domain, peer.uid); }

  bool operator==(const NameOwner&) const = default;
  std::strong_ordering operator<=>(const NameOwner&) const = default;
};

// Identifies a named shared buffer on the node.
struct BufferName {
  NameOwner owner;
  std::string name;

  bool operator==(const BufferName&) const = default;
  std::strong_ordering operator<=>(const BufferName&) const = default;
};

// On the main socket, a listener's buffer is called DOMAIN::NAME.
inline constexpr std::string_view kListenerSeparator = "::";

}  // namespace mb::core
