#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/core/broker.h"
#include "daemon/server/config/config.h"

// Resolves and checks a listener's folder and domain. A listener is a domain's own socket, in a
// folder that a container mounts; whoever connects to it joins that domain.
namespace mb::server {

inline constexpr size_t kMaxListeners = 4096;
absl::Status TooManyListeners();

// The folder that holds the folders of listeners for which none is named.
std::string DefaultListenerParent(const std::string& main_socket);
std::string ListenerSocket(const std::string& folder);

// Returns `spec` with its folder filled in and in normal form. The folder need not exist.
absl::StatusOr<ListenerSpec> ResolveListener(ListenerSpec spec, const std::string& main_socket);
// The canonical path of `folder`, with links resolved and a '/' at the end.
std::string RealFolder(const std::string& folder);

// Checks that `domain` exists and is not a job.
absl::Status CheckListenerDomain(const core::Broker& broker, const std::string& domain);
// Checks that the node's other users cannot reach a socket in `folder`, which need not exist yet. A
// container may run as any user, so it is usually a folder above it that keeps them out.
absl::Status CheckOutOfReach(const std::string& folder);
// Checks that neither of two results of RealFolder() contains the other, since a container that
// mounts one would get both.
absl::Status CheckApart(const std::string& folder, const std::string& other);

// Checks a configuration's listeners as far as that is possible without changing a file. An error
// names the line.
absl::Status CheckListeners(const Config& config, const core::Broker& broker);

}  // namespace mb::server
