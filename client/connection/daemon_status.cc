#include "client/connection/daemon_status.h"

#include <sys/socket.h>

#include <chrono>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/connection/interrupt.h"
#include "client/connection/packet_connection.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"

namespace mb::connection {
namespace {

// The daemon answers from memory, so only one that is stopped or stuck takes this long.
constexpr std::chrono::seconds kStatusTimeout{5};

absl::Status ExplainDialError(const absl::Status& error, const std::string& path) {
  if (absl::IsUnavailable(error) || absl::IsNotFound(error)) {
    return absl::UnavailableError(absl::StrFormat("no daemon answers (%s); %s", error.message(),
                                                  AdviceForAbsentDaemon(path)));
  }
  if (absl::IsPermissionDenied(error)) {
    return absl::PermissionDeniedError(
        absl::StrFormat("%s; ask the daemon's owner for access to its socket", error.message()));
  }
  return error;
}

absl::Status ExplainCallError(const absl::Status& error, const std::string& path) {
  switch (error.code()) {
    case absl::StatusCode::kDeadlineExceeded:
      return absl::UnavailableError(absl::StrFormat(
          "the daemon at %s gave no answer in %s; see whether membrokerd is stopped or stuck",
          Quote(path), FormatDuration(kStatusTimeout)));
    case absl::StatusCode::kUnavailable:
      return absl::UnavailableError(
          absl::StrFormat("the daemon at %s has shut down (%s)", Quote(path), error.message()));
    case absl::StatusCode::kUnimplemented:
      return absl::UnimplementedError(
          absl::StrFormat("%s does not give its status (%s)", Quote(path), error.message()));
    default:
      return error;
  }
}

}  // namespace

absl::StatusOr<std::string> ReadDaemonStatus(const std::string& socket) {
  const std::string path = ClientSocketPath(socket);
  MB_RETURN_IF_ERROR(CheckSocketPath(path));
  absl::StatusOr<UniqueFd> connected =
      ConnectUnix(DescriptorSocketPath(path), SOCK_SEQPACKET | SOCK_NONBLOCK);
  if (!connected.ok()) return ExplainDialError(connected.status(), path);

  PacketConnection connection(*std::move(connected));
  const Interruptible waiting;
  absl::StatusOr<std::string> reply = connection.GetStatus(SystemClock().Now() + kStatusTimeout);
  if (!reply.ok()) return ExplainCallError(reply.status(), path);
  return reply;
}

}  // namespace mb::connection
