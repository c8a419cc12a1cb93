#include "client/cli/rpc/daemon_socket.h"

#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/events/event_ring.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"

namespace mb::cli {

absl::StatusOr<UniqueFd> ConnectToDaemon(const std::string& path) {
  MB_RETURN_IF_ERROR(CheckSocketPath(path));
  absl::StatusOr<UniqueFd> connection = ConnectUnix(path, SOCK_STREAM | SOCK_NONBLOCK);
  const absl::Status& cause = connection.status();
  if (absl::IsPermissionDenied(cause)) {
    return absl::PermissionDeniedError(
        absl::StrCat(cause.message(), "; ask the daemon's owner for access to its socket"));
  }
  if (!absl::IsNotFound(cause) && !absl::IsUnavailable(cause)) return connection;

  std::string message =
      absl::StrCat("no daemon answers (", cause.message(), "); ", AdviceForAbsentDaemon(path));
  const std::string ring =
      std::filesystem::path(path).replace_filename(RingFileName(RingKind::kFailures, 0));
  if (access(ring.c_str(), R_OK) == 0) {
    absl::StrAppend(&message, "; to read what the last one recorded, run: membroker events --file ",
                    ring);
  }
  return absl::UnavailableError(message);
}

}  // namespace mb::cli
