#include "daemon/server/peers/peer_identity.h"

#include <grp.h>
#include <pwd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/strings/numbers.h"
#include "common/base/text.h"
#include "common/os/files.h"

namespace mb::server {
namespace {

constexpr size_t kMaxCommand = 256;

// Calls one of the getpwuid_r family with a buffer that is large enough, and copies a field out.
template <typename Result, typename Key, typename Entry, typename Field>
std::optional<Result> LookUp(int (*find)(Key, Entry*, char*, size_t, Entry**), Key key,
                             Field Entry::*field) {
  constexpr size_t kMostBuffer = size_t{16} << 20;
  for (size_t size = 4096; size <= kMostBuffer; size *= 4) {
    std::vector<char> buffer(size);
    Entry entry{};
    Entry* found = nullptr;
    if (find(key, &entry, buffer.data(), size, &found) == ERANGE) continue;
    if (found == nullptr) break;
    return Result(entry.*field);
  }
  return std::nullopt;
}

std::vector<gid_t> SupplementaryGroups(int socket) {
  // The first call fails for lack of room, and tells how much is needed.
  socklen_t size = 0;
  getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) != 0) groups.clear();
  return groups;
}

std::string CommandOf(pid_t pid) {
  std::string command =
      ReadFileStart("/proc/" + std::to_string(pid) + "/cmdline", kMaxCommand).value_or("");
  command.erase(command.find_last_not_of('\0') + 1);
  std::replace(command.begin(), command.end(), '\0', ' ');
  return Printable(command);
}

}  // namespace

std::optional<uid_t> FindUser(const std::string& name) {
  if (const auto named = LookUp<uid_t>(getpwnam_r, name.c_str(), &passwd::pw_uid)) return named;
  uid_t number = 0;
  return absl::SimpleAtoi(name, &number) ? std::optional(number) : std::nullopt;
}

std::optional<gid_t> FindGroup(const std::string& name) {
  if (const auto named = LookUp<gid_t>(getgrnam_r, name.c_str(), &group::gr_gid)) return named;
  gid_t number = 0;
  return absl::SimpleAtoi(name, &number) ? std::optional(number) : std::nullopt;
}

absl::StatusOr<core::Peer> ReadCredentials(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) {
    return ErrnoError(errno, "cannot identify a connection");
  }
  core::Peer peer{.pid = static_cast<uint32_t>(credentials.pid),
                  .uid = credentials.uid,
                  .user = std::to_string(credentials.uid),
                  .groups = {std::to_string(credentials.gid)}};
  for (const gid_t gid : SupplementaryGroups(socket)) peer.groups.push_back(std::to_string(gid));
  return peer;
}

bool IsOperator(const core::Peer& peer, std::optional<gid_t> admin_group) {
  if (!peer.listener_domain.empty()) return false;
  return peer.uid == 0 || peer.uid == geteuid() ||
         (admin_group && std::find(peer.groups.begin(), peer.groups.end(),
                                   std::to_string(*admin_group)) != peer.groups.end());
}

void AddNames(core::Peer& peer) {
  peer.user = Printable(
      LookUp<std::string>(getpwuid_r, uid_t{peer.uid}, &passwd::pw_name).value_or(peer.user));
  peer.command = CommandOf(static_cast<pid_t>(peer.pid));
  // A domain may list a group by either its number or its name.
  for (const std::string& number : std::vector(peer.groups)) {
    const auto gid = static_cast<gid_t>(std::stoul(number));
    auto name = LookUp<std::string>(getgrgid_r, gid, &group::gr_name);
    // A name of digits would pass for another group's number.
    if (gid_t other = 0; name && !absl::SimpleAtoi(*name, &other)) {
      peer.groups.push_back(*std::move(name));
    }
  }
}

}  // namespace mb::server
