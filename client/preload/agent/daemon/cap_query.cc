#include "client/preload/agent/daemon/cap_query.h"

#include <sys/socket.h>

#include <map>

#include "client/connection/packet_connection.h"
#include "client/preload/agent/base/now.h"
#include "client/preload/agent/base/timing.h"
#include "client/preload/agent/daemon/daemon_wait.h"
#include "common/base/status_macros.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"
#include "membroker/v1/broker.pb.h"
#include "proto/convert.h"

namespace mb::preload {
namespace {

absl::Status AskForCap(const std::string& uuid, v1::GetCapResponse& response) {
  const JobEnvironment job = ReadJobEnvironment();
  StartDaemonIfOnDemand(job);
  MB_ASSIGN_OR_RETURN(UniqueFd socket,
                      ConnectUnix(DescriptorSocketPath(ClientSocketPath(job.socket)),
                                  SOCK_SEQPACKET | SOCK_NONBLOCK));
  v1::GetCapRequest request;
  request.set_domain(job.domain);
  request.set_device(uuid);
  return connection::PacketConnection(std::move(socket))
      .Call(request, response, Now() + AgentTiming::kQueryTimeout);
}

}  // namespace

std::optional<JobUsage> QueryCap(const std::string& uuid) {
  // For each thread, since a fork may happen while another thread holds a lock.
  thread_local std::map<std::string, v1::GetCapResponse> latest;
  thread_local Instant next_try;
  if (Now() >= next_try) {
    v1::GetCapResponse response;
    const absl::Status status = AskForCap(uuid, response);
    if (status.ok()) latest[uuid] = response;
    if (absl::IsDeadlineExceeded(status)) next_try = Now() + AgentTiming::kShortDaemonWait;
  }
  const v1::GetCapResponse& answer = latest[uuid];
  if (!answer.has_cap_bytes()) return std::nullopt;
  return JobUsage{Bytes(answer.cap_bytes()), Bytes(answer.used_bytes())};
}

}  // namespace mb::preload
