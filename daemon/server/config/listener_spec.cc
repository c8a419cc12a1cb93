#include "daemon/server/config/listener_spec.h"

#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "daemon/core/broker.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::server {
namespace {

std::filesystem::path MainFolder(const std::string& main_socket) {
  std::error_code ignored;
  return std::filesystem::absolute(main_socket, ignored).parent_path().lexically_normal();
}

}  // namespace

absl::Status TooManyListeners() {
  return absl::OutOfRangeError(absl::StrFormat(
      "the daemon has its limit of %d listeners; remove some first", kMaxListeners));
}

std::string DefaultListenerParent(const std::string& main_socket) {
  return MainFolder(main_socket) / "listeners";
}

std::string ListenerSocket(const std::string& folder) { return folder + "/broker.sock"; }

absl::StatusOr<ListenerSpec> ResolveListener(ListenerSpec spec, const std::string& main_socket) {
  MB_RETURN_IF_ERROR(core::CheckDomainName(spec.domain));
  if (spec.folder.empty()) {
    spec.folder =
        DefaultListenerParent(main_socket) + "/" + absl::StrReplaceAll(spec.domain, {{"/", "+"}});
  }
  if (spec.folder.front() != '/' || Printable(spec.folder) != spec.folder) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is not the absolute path of a folder; give one like /srv/private/serving",
        Quote(spec.folder)));
  }
  spec.folder = (std::filesystem::path(spec.folder) / "").lexically_normal().parent_path();
  MB_RETURN_IF_ERROR(CheckSocketPath(ListenerSocket(spec.folder)));
  const std::string real = RealFolder(spec.folder);
  if (RealFolder(MainFolder(main_socket)).starts_with(real) ||
      RealFolder(DefaultListenerParent(main_socket)) == real) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s holds the daemon's other sockets too; give the listener a folder of its own",
        Quote(spec.folder)));
  }
  return spec;
}

std::string RealFolder(const std::string& folder) {
  std::error_code unreadable;
  const std::filesystem::path real = std::filesystem::weakly_canonical(folder, unreadable);
  return (unreadable ? std::filesystem::path(folder) : real) / "";
}

absl::Status CheckListenerDomain(const core::Broker& broker, const std::string& domain) {
  MB_ASSIGN_OR_RETURN(const core::DomainInfo found, broker.FindDomain(domain));
  if (!found.job) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s is a job and ends with its clients; bind the listener to a domain", Quote(domain)));
}

absl::Status CheckOutOfReach(const std::string& folder) {
  std::filesystem::path level;
  for (const std::filesystem::path& part : std::filesystem::path(RealFolder(folder))) {
    level /= part;
    struct stat about {};
    if (stat(level.c_str(), &about) == 0 && (about.st_mode & S_IXOTH) == 0) return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "every user of this node could use a socket in %s; put that folder inside one that is closed "
      "to other users (mode 0700), or name no folder",
      Quote(folder)));
}

absl::Status CheckApart(const std::string& folder, const std::string& other) {
  if (!folder.starts_with(other) && !other.starts_with(folder)) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrFormat("another listener has %s, so this one cannot have %s; give each a folder of "
                      "its own",
                      Quote(other), folder == other ? "it too" : Quote(folder)));
}

absl::Status CheckListeners(const Config& config, const core::Broker& broker) {
  std::set<std::string> folders;
  const auto check = [&](const ListenerSpec& given) -> absl::Status {
    MB_ASSIGN_OR_RETURN(const ListenerSpec spec,
                        ResolveListener(given, DaemonSocketPath(config.socket)));
    if (!CheckListenerDomain(broker, spec.domain).ok()) {
      return absl::NotFoundError("the file has no such domain; add a [[domain]] for it");
    }
    if (folders.size() == kMaxListeners) return TooManyListeners();
    const std::string folder = RealFolder(spec.folder);
    for (const std::string& other : folders) MB_RETURN_IF_ERROR(CheckApart(folder, other));
    folders.insert(folder);
    return absl::OkStatus();
  };
  for (const Located<ListenerSpec>& listener : config.listeners) {
    if (const absl::Status status = check(listener.value); !status.ok()) {
      return listener.Error(status.message());
    }
  }
  return absl::OkStatus();
}

}  // namespace mb::server
