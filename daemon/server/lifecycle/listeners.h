#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/server/config/listener_spec.h"
#include "daemon/server/config/reloader.h"
#include "daemon/server/lifecycle/socket_claim.h"
#include "daemon/server/rpc/descriptor_server.h"
#include "daemon/server/rpc/grpc_connections.h"
#include "daemon/state/state_store.h"

namespace mb::server {

// Opens, repairs and closes the listeners, both the configured ones and those added at run time. A
// listener is a pair of sockets, in a folder of its own, whose clients can join only one domain.
// The folder stays when the daemon stops, so a container that has it mounted finds the next
// daemon's sockets in it.
// Ownership: borrows its constructor's arguments.
// Threads: only the event loop's.
class Listeners {
 public:
  struct Info {
    ListenerSpec spec;  // As ResolveListener() returns it.
    bool configured = false;
    absl::Status problem;  // Why it is not open.
  };

  Listeners(const core::Broker& broker, state::StateStore& store, GrpcConnections& connections,
            DescriptorServer& descriptors)
      : broker_(broker), store_(store), connections_(connections), descriptors_(descriptors) {}

  // Opens the configuration's listeners, and then those of the stored ones that it can. A
  // configured one that cannot be opened is an error that names its line, unless running jobs need
  // the daemon. One that other users could reach is no error, but stays closed.
  absl::Status Start(const std::string& main_socket, const Config& config);
  // Prepares a reload, as Reloader::Prepare describes. `next` must have passed CheckListeners().
  absl::StatusOr<Reloader::Commit> Prepare(const Config& next, bool starting = false);
  // Makes the folders and sockets again that were deleted or replaced, and closes a listener that
  // other users have come to be able to reach. Each call looks at a limited number, in turn.
  void Repair();
  // Removes the sockets, but keeps the folders.
  void Stop() { listeners_.clear(); }

  // These two change the store, which the caller syncs. Adding a listener that exists changes
  // nothing, but opens it if it had a problem.
  absl::StatusOr<Info> Add(const ListenerSpec& spec);
  absl::Status Remove(const ListenerSpec& spec);
  std::vector<Info> List() const;
  // Checks that no listener is bound to `domain`.
  absl::Status CheckNoneFor(const std::string& domain) const;

 private:
  struct Listener {
    Info info;
    bool stored = false;
    bool reopen = false;                   // It is closed, and Repair() opens it when it can.
    std::vector<std::string> new_folders;  // What Bind() has made, outermost first.
    std::unique_ptr<SocketClaim> claim;    // Null until it is bound.
    UniqueFd grpc_socket;                  // These two are set only until they are served.
    UniqueFd descriptor_socket;
    EntryPoint entry_point;  // Has the id 0 unless the listener is served.
  };
  using Map = std::map<std::string, Listener>;  // By RealFolder().

  // The listener of that domain and folder, or a new one that is not open.
  absl::StatusOr<Map::iterator> FindOrCreate(const ListenerSpec& spec);
  void RestoreStored(const ListenerSpec& spec);
  void ApplyConfigured(Map configured);
  absl::Status MakeFolders(Listener& listener) const;
  absl::Status Bind(Listener& listener) const;
  // Removes the files and folders that Bind() has made for a listener that is not kept.
  static void Unbind(Listener& listener);
  // Brings back the lost files of a listener that is being served, and keeps its connections.
  absl::Status RestoreFiles(Listener& listener);
  // Opens or repairs the listener, and records the outcome in `info.problem`.
  absl::Status Open(Listener& listener);
  void Close(Listener& listener);

  const core::Broker& broker_;
  state::StateStore& store_;
  GrpcConnections& connections_;
  DescriptorServer& descriptors_;
  std::string main_socket_;
  Map listeners_;
  uint64_t last_entry_point_ = 0;
  std::string last_repaired_;  // The key after which Repair() goes on.
};

}  // namespace mb::server
