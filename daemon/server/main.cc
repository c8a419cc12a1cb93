#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iostream>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "common/os/standard_streams.h"
#include "daemon/device/host_device.h"
#include "daemon/server/daemon.h"
#include "daemon/server/discovery.h"
#include "daemon/server/instance.h"
#include "daemon/server/log.h"
#include "daemon/server/reload_request.h"
#include "daemon/server/setup.h"
#include "daemon/server/supervisor.h"

namespace mb::server {
namespace {

constexpr int kExitFailed = 1;
constexpr int kExitBadUsage = 2;
constexpr size_t kMaxHostDevices = 64;
constexpr Bytes kMaxHostDevice = GiB(64 << 10);

constexpr const char* kExamples = R"(Examples:
  membrokerd                                       serve every GPU on the default socket
  membrokerd --config /etc/membroker/membroker.toml
                                                   with budgets and domains
  membrokerd --config membroker.toml --check       only check that file
  membrokerd --backend host --host-devices 8G,4G --socket /tmp/broker.sock
                                                   two pretend devices, without a GPU

SIGHUP reloads the configuration.
Exit codes: 0 done, 1 failed, 2 bad usage or configuration.)";

struct Flags {
  std::optional<std::string> config;
  std::optional<std::string> socket;
  std::optional<std::string> state_dir;
  std::optional<std::string> backend;
  std::optional<std::string> backing;
  std::optional<std::string> host_devices;
  std::optional<std::string> metrics;
  std::optional<std::string> exit_when_idle;
  std::optional<std::string> log_level;
  std::optional<std::string> reload;
  bool check = false;
};

// Leads an error with the flag and its value.
absl::Status About(const char* flag, const std::string& value, const absl::Status& status) {
  if (status.ok()) return status;
  return absl::InvalidArgumentError(
      absl::StrFormat("%s %s: %s", flag, Quote(value), status.message()));
}

absl::StatusOr<Config> Configure(const Flags& flags) {
  Config config;
  if (flags.config) {
    MB_ASSIGN_OR_RETURN(config, LoadConfig(*flags.config));
  } else {
    // A daemon that `run` starts on demand serves only its user, who cannot give it a file.
    config.blank = !flags.exit_when_idle;
  }
  if (flags.socket) {
    MB_RETURN_IF_ERROR(CheckSocketPath(*flags.socket));
    MB_RETURN_IF_ERROR(About("--socket", *flags.socket, CheckSocket(*flags.socket)));
    config.socket = *flags.socket;
  }
  if (flags.state_dir) {
    MB_RETURN_IF_ERROR(About("--state-dir", *flags.state_dir, CheckStateDir(*flags.state_dir)));
    config.state_dir = *flags.state_dir;
  }
  if (flags.backend) {
    const absl::StatusOr<device::Backend> backend = ParseBackend(*flags.backend);
    MB_RETURN_IF_ERROR(About("--backend", *flags.backend, backend.status()));
    config.backend = *backend;
  }
  if (flags.backing) {
    const absl::StatusOr<BackingPolicy> backing = ParseBacking(*flags.backing);
    MB_RETURN_IF_ERROR(About("--backing", *flags.backing, backing.status()));
    config.backing = *backing;
  }
  if (flags.log_level) {
    const absl::StatusOr<LogLevel> level = ParseLogLevel(*flags.log_level);
    MB_RETURN_IF_ERROR(About("--log-level", *flags.log_level, level.status()));
    config.log_level = *level;
  }
  if (flags.exit_when_idle) {
    const std::string& text = *flags.exit_when_idle;
    const absl::StatusOr<Duration> span = ParseDuration(text);
    MB_RETURN_IF_ERROR(About("--exit-when-idle", text, span.status()));
    if (*span == Duration::zero()) {
      return About("--exit-when-idle", text, absl::InvalidArgumentError("give a time above 0"));
    }
    config.exit_when_idle = *span;
  }
  if (flags.metrics) {
    const absl::StatusOr<ListenAddress> address = ParseListenAddress(*flags.metrics);
    MB_RETURN_IF_ERROR(About("--metrics", *flags.metrics, address.status()));
    config.metrics = *address;
  }
  if (flags.host_devices && config.backend != device::Backend::kHost) {
    return absl::InvalidArgumentError("--host-devices is for the host backend; add --backend host");
  }
  return config;
}

// A pipe would now read as empty, and so as a configuration without domains.
absl::StatusOr<Config> ConfigureAgain(const Flags& flags) {
  if (!flags.config) {
    return absl::FailedPreconditionError("the daemon was started without --config");
  }
  if (struct stat file{}; stat(flags.config->c_str(), &file) == 0 && !S_ISREG(file.st_mode)) {
    return absl::FailedPreconditionError(Quote(*flags.config) +
                                         " is not a plain file, so it cannot be read again");
  }
  MB_ASSIGN_OR_RETURN(Config config, Configure(flags));
  for (const std::string& line : UnknownAccounts(config)) LogWarning(line);
  return config;
}

absl::StatusOr<std::vector<Bytes>> ParseHostDevices(const std::string& list) {
  std::vector<Bytes> sizes;
  for (const std::string& item : std::vector<std::string>(absl::StrSplit(list, ','))) {
    MB_ASSIGN_OR_RETURN(const SizeSpec spec, ParseSize(item));
    const Bytes size = sizes.emplace_back(spec.Resolve(Bytes()));
    if (size < kSegmentUnit || size > kMaxHostDevice) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s is no size for a device; give one from %s to %s", Quote(item),
                          FormatBytes(kSegmentUnit), FormatBytes(kMaxHostDevice)));
    }
  }
  if (sizes.size() <= kMaxHostDevices) return sizes;
  return absl::InvalidArgumentError(
      absl::StrFormat("these are %d devices, and the limit is %d", sizes.size(), kMaxHostDevices));
}

// InvalidArgument for bad flags; any other error means that there is no GPU to be had.
absl::StatusOr<device::Devices> FindDevices(const Flags& flags, const Config& config) {
  if (config.backend == device::Backend::kHost) {
    const std::string list = flags.host_devices.value_or("8GiB");
    const absl::StatusOr<std::vector<Bytes>> sizes = ParseHostDevices(list);
    MB_RETURN_IF_ERROR(About("--host-devices", list, sizes.status()));
    return device::MakeHostDevices(*sizes);
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    LogWarning(absl::StrFormat(
        "CUDA_VISIBLE_DEVICES is %s, so only those GPUs are served, numbered in that order; unset "
        "it to serve all",
        Quote(visible)));
  }
  return FindGpusOrExit(config.driver_timeout);
}

absl::Status Check(const Flags& flags, const Config& config) {
  const absl::StatusOr<device::Devices> devices = FindDevices(flags, config);
  if (absl::IsInvalidArgument(devices.status())) return devices.status();
  MB_RETURN_IF_ERROR(devices.ok() ? CheckConfig(config, device::Describe(*devices))
                                  : CheckConfigWithoutDevices(config));
  std::cout << absl::StrFormat("%s is valid, with %d domain%s\n",
                               flags.config ? Quote(*flags.config) : "the default configuration",
                               config.domains.size(), config.domains.size() == 1 ? "" : "s");
  const auto warn = [](const std::vector<std::string>& lines) {
    for (const std::string& line : lines) std::cout << "warning: " << Printable(line) << '\n';
  };
  if (flags.config && config.blank) {
    warn(
        {"the file is empty, and a daemon whose last configuration had limits refuses it; to "
         "drop every setting, leave `version = 1` in it"});
  }
  warn(UnknownAccounts(config));
  if (devices.ok()) warn(AbsentDevices(config, device::Describe(*devices)));
  warn(ClosedByDefault(config));
  if (!devices.ok()) {
    std::cout << absl::StrFormat(
        "not checked: that the GPUs it names exist, that sizes fit them, and percentages against "
        "byte counts, because %s\n",
        devices.status().message());
  }
  return absl::OkStatus();
}

absl::Status Run(const Flags& flags) {
  if (flags.reload) return RequestReload(*flags.reload);
  MB_ASSIGN_OR_RETURN(const Config config, Configure(flags));
  SetLogLevel(config.log_level);
  const std::string activated = ActivatedSocket();
  const std::string socket = DaemonSocketPath(config.socket.empty() ? activated : config.socket);
  MB_RETURN_IF_ERROR(CheckSocketPath(socket));
  if (flags.check) return Check(flags, config);

  // Before the driver, which is slow to load, and without touching a file until all is valid.
  MB_RETURN_IF_ERROR(CheckActivatedSockets(socket));
  MB_RETURN_IF_ERROR(Instance::CheckVacant(socket));
  BlockSignals();
  absl::StatusOr<device::Devices> devices = FindDevices(flags, config);
  if (absl::IsInvalidArgument(devices.status())) return devices.status();
  if (!devices.ok()) {
    MB_RETURN_IF_ERROR(CheckConfigWithoutDevices(config));
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s; to run without a GPU, use --backend host", devices.status().message()));
  }

  for (const std::string& line : UnknownAccounts(config)) LogWarning(line);

  const char* variable = std::getenv(kSocketVariable);
  const bool named = !config.socket.empty() || (variable != nullptr && *variable != '\0');
  return Serve(config, *std::move(devices), socket, /*create_folder=*/!named,
               [&flags] { return ConfigureAgain(flags); });
}

int Fail(const std::string& message, int code) {
  std::cerr << ErrorMark() + "membrokerd: " + Printable(message) + "\n";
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
