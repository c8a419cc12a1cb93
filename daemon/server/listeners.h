#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/server/connections.h"
#include "daemon/server/descriptor_server.h"
#include "daemon/server/instance.h"
#include "daemon/server/listener_spec.h"
#include "daemon/server/reloader.h"
#include "daemon/state/store.h"

namespace mb::server {

// Makes and serves again whichever of one door's two sockets was deleted or replaced. Connections
// that came through the old socket stay open.
absl::Status RestoreSockets(Instance& files, const std::string& socket, const Door& door,
                            Connections& connections, DescriptorServer& descriptors);

// The sockets that are bound to one domain, each pair in a folder of its own. A folder stays when
// the daemon stops, so a container that has it mounted finds the next daemon's sockets in it.
// Ownership: borrows its constructor's arguments.
// Threads: the loop's.
class Listeners {
 public:
  struct Info {
    ListenerSpec spec;  // Resolved.
    bool configured = false;
    absl::Status problem;  // Why it is not open.
  };

  Listeners(const core::Broker& broker, state::Store& store, Connections& connections,
            DescriptorServer& descriptors)
      : broker_(broker), store_(store), connections_(connections), descriptors_(descriptors) {}

  // Opens the configuration's, or fails with the line unless running jobs need the daemon. One that
  // other users could reach only stays closed. Then opens the stored ones that it can.
  absl::Status Start(const std::string& main_socket, const Config& config);
  // For a reload. `next` must have passed CheckListeners().
  absl::StatusOr<Reloader::Commit> Prepare(const Config& next, bool starting = false);
  // Makes the folders and sockets again that were deleted or replaced, and closes a listener that
  // other users have come to be able to reach. Each call looks at a limited number, in turn.
  void Repair();
  // Removes the sockets, but keeps the folders.
  void Stop() { listeners_.clear(); }

  // These two change the store, which the caller syncs. One that exists stays as it is, or is
  // opened if it had a problem.
  absl::StatusOr<Info> Add(const ListenerSpec& spec);
  absl::Status Remove(const ListenerSpec& spec);
  std::vector<Info> List() const;
  // That no listener is bound to `domain`.
  absl::Status CheckNoneFor(const std::string& domain) const;

 private:
  struct Listener {
    Info info;
    bool stored = false;
    bool reopen = false;                   // It is closed, and Repair() opens it when it can.
    std::vector<std::string> new_folders;  // What Bind() has made, outermost first.
    std::unique_ptr<Instance> sockets;     // Null until it is bound.
    UniqueFd calls;                        // These two, only until they are served.
    UniqueFd tickets;
    Door door;  // The default one unless it is served.
  };
  using Map = std::map<std::string, Listener>;  // By RealFolder().

  // The listener of that domain and folder, or a new one that is not open.
  absl::StatusOr<Map::iterator> Enter(const ListenerSpec& spec);
  void Restore(const ListenerSpec& spec);
  void Adopt(Map configured);
  absl::Status MakeFolders(Listener& listener) const;
  absl::Status Bind(Listener& listener) const;
  // Removes the files and folders that Bind() has made for a listener that is not kept.
  static void Unbind(Listener& listener);
  // Brings back the lost files of a listener that is being served, and keeps its connections.
  absl::Status RestoreFiles(Listener& listener);
  // Records its outcome as the listener's problem.
  absl::Status Open(Listener& listener);
  void Close(Listener& listener);

  const core::Broker& broker_;
  state::Store& store_;
  Connections& connections_;
  DescriptorServer& descriptors_;
  std::string main_socket_;
  Map listeners_;
  uint64_t last_door_ = 0;
  std::string last_repaired_;  // The key after which Repair() goes on.
};

}  // namespace mb::server
