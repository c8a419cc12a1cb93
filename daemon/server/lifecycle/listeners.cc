#include "daemon/server/lifecycle/listeners.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "daemon/base/log.h"
#include "daemon/server/lifecycle/file_repair.h"
#include "daemon/server/lifecycle/file_watch.h"

namespace mb::server {
namespace {

// Each takes a few system calls on the core's thread.
constexpr size_t kListenersPerRepair = 128;

// Whoever else could write there could put a socket of their own in the listener's place. A folder
// that had to be made is added to `new_folders`.
absl::Status MakeOwnFolder(const std::string& folder, mode_t mode,
                           std::vector<std::string>& new_folders) {
  const bool made = mkdir(folder.c_str(), mode) == 0 && chmod(folder.c_str(), mode) == 0;
  if (made) new_folders.push_back(folder);
  if (!made && errno != EEXIST) {
    return absl::FailedPreconditionError(
        ErrnoError(errno, "cannot create the folder " + Quote(folder)).message());
  }
  if (CheckOwnFolder(ListenerSocket(folder)).ok()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s is not a folder that only the daemon's user may write to; change that, or choose another",
      Quote(folder)));
}

void LogClosed(const ListenerSpec& spec, const absl::Status& why) {
  if (why.ok()) return;
  LogWarning(
      absl::StrFormat("the listener in %s is closed: %s", Quote(spec.folder), why.message()));
}

}  // namespace

absl::Status Listeners::Start(const std::string& main_socket, const Config& config) {
  main_socket_ = main_socket;
  MB_ASSIGN_OR_RETURN(const Reloader::Commit commit, Prepare(config, /*starting=*/true));
  commit();
  for (const auto& [folder, fields] : std::map(store_.state().listeners)) {
    const auto domain = fields.find("domain");
    RestoreStored({domain == fields.end() ? "" : domain->second, folder});
  }
  return absl::OkStatus();
}

void Listeners::RestoreStored(const ListenerSpec& spec) {
  const absl::StatusOr<Map::iterator> entry = FindOrCreate(spec);
  if (entry.ok()) {
    (*entry)->second.stored = true;
    return LogClosed(spec, Open((*entry)->second));
  }
  LogWarning(absl::StrFormat("the stored listener in %s is dropped: %s", Quote(spec.folder),
                             entry.status().message()));
  store_.Change([spec](state::StoredState& state) { state.listeners.erase(spec.folder); });
}

absl::StatusOr<Reloader::Commit> Listeners::Prepare(const Config& next, bool starting) {
  // ApplyConfigured() empties it, so whatever is left at the end belongs to a reload that was
  // refused.
  const std::shared_ptr<Map> configured(new Map, [](Map* unused) {
    // Twice, since a folder that one listener has made may hold the folders of others.
    for (auto& [real, listener] : *unused) Unbind(listener);
    for (auto& [real, listener] : *unused) Unbind(listener);
    delete unused;
  });
  const auto prepare = [&](const ListenerSpec& given) -> absl::Status {
    MB_ASSIGN_OR_RETURN(const ListenerSpec spec, ResolveListener(given, main_socket_));
    const std::string real = RealFolder(spec.folder);
    for (const auto& [other, listener] : listeners_) {
      const bool same = other == real && listener.info.spec.domain == spec.domain;
      if (listener.stored && !same) MB_RETURN_IF_ERROR(CheckApart(real, other));
    }
    Listener& listener = (*configured)[real] = {.info = {spec, /*configured=*/true}};
    listener.reopen = starting && !given.folder.empty() && !CheckOutOfReach(spec.folder).ok();
    const bool may_stay_closed = listener.reopen || (starting && broker_.HasClients());
    return may_stay_closed || listeners_.contains(real) ? absl::OkStatus() : Bind(listener);
  };
  for (const Located<ListenerSpec>& listener : next.listeners) {
    if (const absl::Status status = prepare(listener.value); !status.ok()) {
      return listener.Error(status.message());
    }
  }
  return [this, configured] { ApplyConfigured(std::exchange(*configured, {})); };
}

void Listeners::ApplyConfigured(Map configured) {
  for (auto entry = listeners_.begin(); entry != listeners_.end();) {
    Info& info = entry->second.info;
    const auto next = configured.find(entry->first);
    info.configured = next != configured.end() && next->second.info.spec.domain == info.spec.domain;
    if (info.configured || entry->second.stored) {
      ++entry;
    } else {
      Close(entry->second);
      entry = listeners_.erase(entry);
    }
  }
  listeners_.merge(configured);
  for (auto& [real, listener] : listeners_) LogClosed(listener.info.spec, Open(listener));
}

absl::StatusOr<Listeners::Map::iterator> Listeners::FindOrCreate(const ListenerSpec& spec) {
  MB_ASSIGN_OR_RETURN(const ListenerSpec resolved, ResolveListener(spec, main_socket_));
  const std::string real = RealFolder(resolved.folder);
  const auto same = listeners_.find(real);
  if (same != listeners_.end() && same->second.info.spec.domain == spec.domain) return same;
  for (const auto& [other, listener] : listeners_) MB_RETURN_IF_ERROR(CheckApart(real, other));
  if (listeners_.size() >= kMaxListeners) return TooManyListeners();
  return listeners_.emplace(real, Listener{.info = {resolved}}).first;
}

absl::StatusOr<Listeners::Info> Listeners::Add(const ListenerSpec& spec) {
  MB_ASSIGN_OR_RETURN(const Map::iterator entry, FindOrCreate(spec));
  Listener& listener = entry->second;
  const bool is_new = !listener.stored && !listener.info.configured;
  if (absl::Status status = Open(listener); !status.ok()) {
    if (is_new) {
      Unbind(listener);
      listeners_.erase(entry);
    }
    return status;
  }
  if (is_new) {
    listener.stored = true;
    store_.Change([added = listener.info.spec](state::StoredState& state) {
      state.listeners[added.folder] = {{"domain", added.domain}};
    });
  }
  return listener.info;
}

absl::Status Listeners::Remove(const ListenerSpec& spec) {
  MB_ASSIGN_OR_RETURN(const ListenerSpec resolved, ResolveListener(spec, main_socket_));
  const auto found = listeners_.find(RealFolder(resolved.folder));
  if (found == listeners_.end() || found->second.info.spec.domain != spec.domain) {
    return absl::NotFoundError(
        absl::StrFormat("%s has no listener in %s; see `membroker listener list`",
                        Quote(spec.domain), Quote(resolved.folder)));
  }
  if (found->second.info.configured) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the listener in %s comes from the configuration; remove it there",
                        Quote(resolved.folder)));
  }
  const std::string folder = found->second.info.spec.folder;
  Close(found->second);
  listeners_.erase(found);
  store_.Change([folder](state::StoredState& state) { state.listeners.erase(folder); });
  // One that the operator chose may be mounted somewhere, and is theirs to remove.
  if (folder.starts_with(DefaultListenerParent(main_socket_) + "/")) rmdir(folder.c_str());
  return absl::OkStatus();
}

std::vector<Listeners::Info> Listeners::List() const {
  std::vector<Info> list;
  list.reserve(listeners_.size());
  for (const auto& [real, listener] : listeners_) list.push_back(listener.info);
  return list;
}

absl::Status Listeners::CheckNoneFor(const std::string& domain) const {
  for (const auto& [real, listener] : listeners_) {
    if (listener.info.spec.domain != domain) continue;
    return absl::FailedPreconditionError(
        absl::StrFormat("%s has a listener in %s; remove that first, with `membroker listener rm`",
                        Quote(domain), Quote(listener.info.spec.folder)));
  }
  return absl::OkStatus();
}

void Listeners::Repair() {
  auto entry = listeners_.upper_bound(last_repaired_);
  for (size_t left = std::min(listeners_.size(), kListenersPerRepair); left > 0; --left, ++entry) {
    if (entry == listeners_.end()) entry = listeners_.begin();
    last_repaired_ = entry->first;
    Listener& listener = entry->second;
    const bool was_open = listener.entry_point.id != 0;
    if (!was_open && !listener.reopen) continue;
    const absl::Status problem = Open(listener);
    listener.reopen = !problem.ok();
    if (was_open) {
      LogClosed(listener.info.spec, problem);
    } else if (problem.ok()) {
      LogInfo("the listener in " + Quote(listener.info.spec.folder) + " is open again");
    }
  }
}

absl::Status Listeners::MakeFolders(Listener& listener) const {
  const std::string& folder = listener.info.spec.folder;
  listener.new_folders.clear();
  if (const std::string parent = DefaultListenerParent(main_socket_);
      folder.starts_with(parent + "/")) {
    MB_RETURN_IF_ERROR(MakeOwnFolder(parent, 0700, listener.new_folders));
  }
  MB_RETURN_IF_ERROR(MakeOwnFolder(folder, 0755, listener.new_folders));
  return CheckOutOfReach(folder);
}

absl::Status Listeners::Bind(Listener& listener) const {
  MB_RETURN_IF_ERROR(MakeFolders(listener));
  const std::string socket = ListenerSocket(listener.info.spec.folder);
  listener.claim = std::make_unique<SocketClaim>("folder");
  MB_RETURN_IF_ERROR(listener.claim->Claim(socket));
  MB_ASSIGN_OR_RETURN(listener.descriptor_socket,
                      listener.claim->Listen(DescriptorSocketPath(socket), SOCK_SEQPACKET));
  MB_ASSIGN_OR_RETURN(listener.grpc_socket, listener.claim->Listen(socket, SOCK_STREAM));
  return absl::OkStatus();
}

void Listeners::Unbind(Listener& listener) {
  if (listener.claim) listener.claim->RemoveFiles();
  const std::vector<std::string>& folders = listener.new_folders;
  for (auto folder = folders.rbegin(); folder != folders.rend(); ++folder) rmdir(folder->c_str());
}

absl::Status Listeners::RestoreFiles(Listener& listener) {
  MB_RETURN_IF_ERROR(MakeFolders(listener));
  for (const std::string& folder : listener.new_folders) LogRestoredFile(folder);
  SocketClaim& claim = *listener.claim;
  if (!claim.HasLock()) MB_RETURN_IF_ERROR(claim.Relock());
  return RestoreSockets(claim, ListenerSocket(listener.info.spec.folder), listener.entry_point,
                        connections_, descriptors_);
}

absl::Status Listeners::Open(Listener& listener) {
  const auto open = [&]() -> absl::Status {
    MB_RETURN_IF_ERROR(CheckListenerDomain(broker_, listener.info.spec.domain));
    if (listener.entry_point.id != 0) return RestoreFiles(listener);
    if (!listener.claim) MB_RETURN_IF_ERROR(Bind(listener));
    listener.entry_point = {++last_entry_point_, listener.info.spec.domain};
    MB_RETURN_IF_ERROR(
        descriptors_.Start(std::move(listener.descriptor_socket), listener.entry_point));
    return connections_.Start(std::move(listener.grpc_socket), listener.entry_point);
  };
  listener.info.problem = open();
  if (!listener.info.problem.ok()) Close(listener);
  return listener.info.problem;
}

void Listeners::Close(Listener& listener) {
  if (const EntryPoint entry_point = std::exchange(listener.entry_point, {}); entry_point.id != 0) {
    connections_.CloseEntryPoint(entry_point);
    descriptors_.CloseEntryPoint(entry_point);
  }
  if (listener.claim) listener.claim->RemoveFiles();
  listener.claim.reset();
  listener.grpc_socket.Reset();
  listener.descriptor_socket.Reset();
}

}  // namespace mb::server
