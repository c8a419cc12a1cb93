#include "daemon/server/lifecycle/file_repair.h"

#include <sys/socket.h>
#include <unistd.h>

#include <utility>

#include "common/base/status_macros.h"
#include "common/os/socket_path.h"
#include "daemon/base/log.h"

namespace mb::server {

absl::Status RestoreSockets(SocketClaim& claim, const std::string& socket,
                            const EntryPoint& entry_point, GrpcConnections& connections,
                            DescriptorServer& descriptors) {
  if (const std::string path = DescriptorSocketPath(socket); !claim.HasSocket(path)) {
    MB_ASSIGN_OR_RETURN(UniqueFd descriptor_socket, claim.ListenAgain(path, SOCK_SEQPACKET));
    MB_RETURN_IF_ERROR(descriptors.Start(std::move(descriptor_socket), entry_point));
  }
  if (claim.HasSocket(socket)) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(UniqueFd grpc_socket, claim.ListenAgain(socket, SOCK_STREAM));
  return connections.Start(std::move(grpc_socket), entry_point);
}

void RestoreStateFile(state::StateStore& store, const std::string& path, FileWatch& files) {
  const auto missing = [&store, path] {
    return access(path.c_str(), F_OK) != 0 &&
           state::EncodeStoredState(store.state()) != state::EncodeStoredState({});
  };
  if (!missing()) return;
  // The file's first write may still be under way.
  store.Sync([&store, &files, path, missing](const absl::Status& earlier_writes) {
    if (!earlier_writes.ok() || !missing() || !files.EnsureLock()) return;
    store.Change([](state::StoredState& /*unchanged*/) {});
    store.Sync([path](const absl::Status& stored) {
      stored.ok() ? LogRestoredFile(path) : LogError(std::string(stored.message()));
    });
  });
}

}  // namespace mb::server
