// The entry point of membrokerd: parses the command line, and then serves, checks the configuration
// (--check) or asks a running daemon to reload (--reload).

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iostream>
#include <optional>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "common/os/standard_streams.h"
#include "daemon/base/log.h"
#include "daemon/server/check_command.h"
#include "daemon/server/config/core_setup.h"
#include "daemon/server/config/reload_request.h"
#include "daemon/server/daemon.h"
#include "daemon/server/flags.h"
#include "daemon/server/lifecycle/socket_claim.h"
#include "daemon/server/runtime/socket_activation.h"

namespace mb::server {
namespace {

constexpr int kExitFailed = 1;
constexpr int kExitBadUsage = 2;

constexpr const char* kExamples = R"(Examples:
  membrokerd                                       serve every GPU on the default socket
  membrokerd --config /etc/membroker/membroker.toml
                                                   with budgets and domains
  membrokerd --config membroker.toml --check       only check that file
  membrokerd --backend host --host-devices 8G,4G --socket /tmp/broker.sock
                                                   two pretend devices, without a GPU

SIGHUP reloads the configuration.
Exit codes: 0 done, 1 failed, 2 bad usage or configuration.)";

absl::Status Run(const Flags& flags) {
  if (flags.reload) return RequestReload(*flags.reload);
  MB_ASSIGN_OR_RETURN(const Config config, ConfigFromFlags(flags));
  SetLogLevel(config.log_level);
  const std::string activated = ActivatedSocketPath();
  const std::string socket = DaemonSocketPath(config.socket.empty() ? activated : config.socket);
  MB_RETURN_IF_ERROR(CheckSocketPath(socket));
  if (flags.check) return RunCheckCommand(flags, config);

  // Before the driver, which is slow to load, and without touching a file until all is valid.
  MB_RETURN_IF_ERROR(CheckActivatedSockets(socket));
  MB_RETURN_IF_ERROR(SocketClaim::CheckVacant(socket));
  BlockSignals();
  absl::StatusOr<device::Devices> devices = DevicesFromFlags(flags, config);
  if (absl::IsInvalidArgument(devices.status())) return devices.status();
  if (!devices.ok()) {
    MB_RETURN_IF_ERROR(CheckConfigWithoutDevices(config));
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s; to run without a GPU, use --backend host", devices.status().message()));
  }

  for (const std::string& line : UnknownUsersAndGroups(config)) LogWarning(line);

  const char* variable = std::getenv(kSocketVariable);
  const bool named = !config.socket.empty() || (variable != nullptr && *variable != '\0');
  return Serve(config, *std::move(devices), socket, /*create_folder=*/!named,
               [&flags] { return ConfigForReload(flags); });
}

int Fail(const std::string& message, int code) {
  std::cerr << JournaldErrorPrefix() + "membrokerd: " + Printable(message) + "\n";
  return code;
}

int Main(int argc, char** argv) {
  CLI::App app("The daemon that owns a node's GPU memory and hands it out.", "membrokerd");
  app.footer(kExamples);
  app.set_version_flag("--version", "membrokerd " MEMBROKER_VERSION);
  Flags flags;
  const auto add = [&app](const char* name, std::optional<std::string>& target, const char* type,
                          const char* help) {
    app.add_option_function<std::string>(
           name, [&target](const std::string& value) { target = value; }, help)
        ->type_name(type);
  };
  add("--config", flags.config, "FILE", "Budgets, domains and settings, in TOML");
  add("--socket", flags.socket, "PATH",
      "Default: $MEMBROKER_SOCKET, else /run/membroker/broker.sock, else the user's own");
  add("--state-dir", flags.state_dir, "FOLDER",
      "Where changes to domains are kept; default /var/lib/membroker for the system's socket");
  add("--backend", flags.backend, "cuda|host", "Where memory comes from; default cuda");
  add("--backing", flags.backing, "auto|ipc|vmm",
      "How memory is shared with clients (default: auto)");
  add("--host-devices", flags.host_devices, "SIZE[,SIZE...]",
      "The host backend's devices; default 8GiB");
  add("--metrics", flags.metrics, "HOST:PORT",
      "Serve /metrics and /healthz over HTTP; default off");
  add("--exit-when-idle", flags.exit_when_idle, "TIME",
      "Exit after this long without a client, a connection or a shared buffer");
  add("--log-level", flags.log_level, "LEVEL", "error, warning, info (default) or debug");
  add("--time-scale", flags.time_scale, "FACTOR",
      "Multiply every timer of admission and reclaim, as tests do; default 1");
  add("--reload", flags.reload, "PID", "Make that daemon reload; fails, saying why, if it refuses");
  app.add_flag("--check", flags.check, "Check the configuration and exit, changing nothing");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    return Fail(std::string(error.what()) + "; see membrokerd --help", kExitBadUsage);
  }

  const absl::Status status = Run(flags);
  FlushLog();
  if (status.ok()) return EXIT_SUCCESS;
  return Fail(std::string(status.message()),
              absl::IsInvalidArgument(status) ? kExitBadUsage : kExitFailed);
}

}  // namespace
}  // namespace mb::server

int main(int argc, char** argv) {
  mb::ReserveStandardStreams();
  // A shim inherited from a `membroker env` shell must not attach the daemon to itself.
  setenv("MEMBROKER_IN_DAEMON", "1", /*overwrite=*/1);
  try {
    return mb::server::Main(argc, argv);
  } catch (const std::exception& error) {
    return mb::server::Fail(error.what(), mb::server::kExitFailed);
  }
}
