#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

#include "daemon/core/messages.h"

namespace mb::core {

// Whose set of names a shared buffer is in. Each user of the main socket has a set, and so has each
// listener. A listener's peers share theirs, because a container chooses its own uids.
struct NameOwner {
  std::string listener;  // Its domain. Empty for a user.
  uint32_t uid = 0;      // Zero for a listener.

  static NameOwner Of(const std::string& listener, uint32_t uid) {
    return {listener, listener.empty() ? uid : 0};
  }
  static NameOwner Of(const Peer& peer) { return Of(peer.bound, peer.uid); }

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
