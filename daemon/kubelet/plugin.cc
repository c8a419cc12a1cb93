#include "daemon/kubelet/plugin.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "daemon/base/log.h"
#include "daemon/base/state_file.h"
#include "daemon/kubelet/folders.h"
#include "daemon/kubelet/health.h"
#include "daemon/kubelet/resource_server.h"

namespace mb::kubelet {
namespace {

absl::StatusOr<UniqueFd> LockOutOtherPlugins(const std::string& socket) {
  MB_RETURN_IF_ERROR(MakeFolders(FolderOf(socket)));
  const std::string path = JoinPath(FolderOf(socket), "device-plugin.lock");
  UniqueFd lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) return ErrnoError(errno, "cannot open " + Quote(path));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  return absl::FailedPreconditionError(absl::StrFormat(
      "another device plugin serves the daemon at %s; stop that one first", Quote(socket)));
}

// Whether one of `signals` came within `span`.
bool AwaitSignal(const sigset_t& signals, Duration span) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(span);
  const timespec timeout{seconds.count(), (span - seconds).count()};
  return sigtimedwait(&signals, nullptr, &timeout) > 0;
}

// Offers the daemon's GPUs to the kubelet, a round at a time.
class Plugin {
 public:
  Plugin(const PluginSettings& settings, Reconciler& reconciler, const ContainerSetup& setup)
      : settings_(settings), reconciler_(reconciler), setup_(setup) {}

  // OK if containers can be served.
  absl::Status RunRound() {
    const Reconciler::RoundResult round = reconciler_.Reconcile();
    absl::Status status = round.gpus.ok() ? round.listed : round.gpus.status();
    // Units are given out only once the plugin knows which are in use.
    if (!synced_ && !status.ok()) return status;
    if (!std::exchange(synced_, true) && round.idle) RemoveOtherVersions(setup_.libraries);

    const Instant now = SystemClock().Now();
    if (round.gpus.ok()) {
      gpus_ = *round.gpus;
      last_daemon_answer_ = now;
    }
    // A pod on its way to this node would fail if a short restart withdrew its units.
    Advertise(/*daemon_lives=*/now - last_daemon_answer_ <= settings_.grace);
    for (const auto& [resource, server] : servers_) status.Update(server->EnsureRegistered());
    return status;
  }

 private:
  void Advertise(bool daemon_lives) {
    std::map<std::string, ResourceServer::UnitHealth> by_resource;
    for (const auto& [resource, server] : servers_) by_resource[resource] = {};
    for (const Gpu& gpu : gpus_) {
      ResourceServer::UnitHealth& units =
          by_resource[settings_.resource_per_gpu
                          ? absl::StrFormat("%s-%d", settings_.resource, gpu.index)
                          : settings_.resource];
      for (const std::string& id : UnitsOf(gpu, settings_.unit_settings)) {
        units[id] = daemon_lives && gpu.unhealthy.empty();
      }
    }
    for (const auto& [resource, units] : by_resource) {
      std::unique_ptr<ResourceServer>& server = servers_[resource];
      if (server == nullptr) {
        server = ResourceServer::Create(settings_.kubelet_folder, resource, reconciler_, setup_);
      }
      server->Advertise(units);
    }
  }

  const PluginSettings& settings_;
  Reconciler& reconciler_;
  const ContainerSetup& setup_;
  bool synced_ = false;
  std::vector<Gpu> gpus_;
  Instant last_daemon_answer_;
  std::map<std::string, std::unique_ptr<ResourceServer>> servers_;
};

}  // namespace

std::string HealthFile(const PluginSettings& settings) {
  return JoinPath(FolderOf(settings.socket), "device-plugin.health");
}

absl::Status RunPlugin(const PluginSettings& settings) {
  sigset_t endings;
  sigemptyset(&endings);
  for (const int ending : {SIGTERM, SIGINT}) sigaddset(&endings, ending);
  pthread_sigmask(SIG_BLOCK, &endings, nullptr);
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));

  MB_ASSIGN_OR_RETURN(const UniqueFd lock, LockOutOtherPlugins(settings.socket));
  const std::string health = HealthFile(settings);
  MB_RETURN_IF_ERROR(ReportHealth(health, absl::UnavailableError("the plugin is starting")));
  MB_ASSIGN_OR_RETURN(ContainerLibraries libraries,
                      InstallLibraries(settings.libraries, settings.state_folder));
  const ContainerSetup setup{std::move(libraries), settings.cdi_kind};
  Reconciler reconciler(settings.socket, settings.kubelet_folder, settings.unit_settings,
                        settings.grace);
  MB_RETURN_IF_ERROR(reconciler.Load());

  Plugin plugin(settings, reconciler, setup);
  std::optional<absl::Status> logged;
  do {
    absl::Status status = plugin.RunRound();
    status.Update(ReportHealth(health, status));
    if (std::exchange(logged, status) == status) continue;
    status.ok() ? LogInfo("ready") : LogWarning("not ready: " + std::string(status.message()));
  } while (!AwaitSignal(endings, settings.period));
  unlink(health.c_str());
  return absl::OkStatus();
}

}  // namespace mb::kubelet
