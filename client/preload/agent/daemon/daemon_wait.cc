#include "client/preload/agent/daemon/daemon_wait.h"

#include <cstdlib>
#include <thread>
#include <utility>

#include "client/preload/agent/base/interrupt_watch.h"
#include "client/preload/agent/base/log.h"
#include "client/preload/agent/base/timing.h"
#include "common/base/job_name.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "membroker/interrupt.h"

namespace mb::preload {
namespace {

constexpr Duration kConnectPause = std::chrono::milliseconds(40);

}  // namespace

membroker_status CallUnlessDaemonAway(absl::FunctionRef<membroker_status()> call) {
  const auto at_once = [](void* /*user*/) -> int32_t { return 1; };
  const membroker_interrupt_check before = membroker_set_interrupt_check({at_once, nullptr});
  const membroker_status status = call();
  membroker_set_interrupt_check(before);
  return status;
}

std::string WaitingForDaemonLine() {
  return "waiting for the daemon at " + Quote(ClientSocketPath(""));
}

absl::StatusOr<membroker_client*> ConnectWithin(Duration wait, bool quiet) {
  if (wait == Duration()) wait = AgentTiming::kShortDaemonWait;
  membroker_connect_options options = MEMBROKER_INIT(membroker_connect_options);
  options.domain = std::getenv("MEMBROKER_DOMAIN");
  const bool in_job = options.domain != nullptr && IsNamedAsJob(options.domain);
  const Instant began = SystemClock().Now();
  const AgentTiming timing = AgentTiming::FromDaemon({}, {});  // No daemon has answered yet.
  InterruptWatch watch;
  for (Instant last_away = began;;) {
    membroker_client* client = nullptr;
    const membroker_status status =
        CallUnlessDaemonAway([&] { return membroker_connect(&options, &client); });
    if (status == MEMBROKER_OK) return client;

    const Instant now = SystemClock().Now();
    if (DaemonWasAway(status)) {
      last_away = now;
      if (now - began >= wait || InterruptWatch::Interrupted()) {
        return absl::UnavailableError(
            absl::StrFormat("no daemon has answered at %s in %s; start membrokerd",
                            Quote(ClientSocketPath("")), FormatDuration(now - began)));
      }
      if (now - began >= timing.announce_wait_after && !std::exchange(quiet, true))
        PrintLine(WaitingForDaemonLine());
    } else if (status != MEMBROKER_ERROR_NOT_FOUND || !in_job ||
               now - last_away >= AgentTiming::kJobReturnWait) {
      return absl::UnavailableError(membroker_last_error());
    }
    watch.Arm();
    std::this_thread::sleep_for(kConnectPause);
  }
}

}  // namespace mb::preload
