#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/core/broker.h"
#include "daemon/server/config.h"

// Where a listener's folder is, and what it and the domain must satisfy.
namespace mb::server {

inline constexpr size_t kMaxListeners = 4096;
absl::Status TooManyListeners();

// The folder of those that name none.
std::string DefaultListenerParent(const std::string& main_socket);
std::string ListenerSocket(const std::string& folder);

// `spec` with its folder filled in and in normal form. The folder need not exist.
absl::StatusOr<ListenerSpec> ResolveListener(ListenerSpec spec, const std::string& main_socket);
// The same for each folder however it is reached, with a '/' at the end.
std::string RealFolder(const std::string& folder);

// That the domain is one that lasts.
absl::Status CheckListenerDomain(const core::Broker& broker, const std::string& domain);
// That the node's other users cannot reach a socket in `folder`, which need not exist yet. A
// container may run as any user, so it is usually a folder above it that keeps them out.
absl::Status CheckOutOfReach(const std::string& folder);
// That whoever gets one of two real folders does not get the other with it.
absl::Status CheckApart(const std::string& folder, const std::string& other);

// What can be known of a configuration's listeners without touching a file. An error names its
// line.
absl::Status CheckListeners(const Config& config, const core::Broker& broker);

}  // namespace mb::server
