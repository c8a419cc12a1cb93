#include "daemon/server/daemon.h"

#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "daemon/server/accounts.h"
#include "daemon/server/admin_service.h"
#include "daemon/server/broker_service.h"
#include "daemon/server/connections.h"
#include "daemon/server/descriptor_server.h"
#include "daemon/server/domain_news.h"
#include "daemon/server/file_watch.h"
#include "daemon/server/files.h"
#include "daemon/server/idle_watch.h"
#include "daemon/server/instance.h"
#include "daemon/server/listener_service.h"
#include "daemon/server/log.h"
#include "daemon/server/metrics.h"
#include "daemon/server/recovery.h"
#include "daemon/server/reload_request.h"
#include "daemon/server/setup.h"
#include "daemon/server/shared_service.h"
#include "daemon/server/supervisor.h"
#include "daemon/server/transport.h"

namespace mb::server {
namespace {

// gRPC aborts, rather than fails, if it cannot open its own few descriptors.
constexpr rlim_t kLeastDescriptors = 64;

sigset_t HandledSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, ReloadRequestSignal()}) {
    sigaddset(&signals, signal);
  }
  return signals;
}

// Each client takes several descriptors, and each host segment one.
absl::Status RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max >= kLeastDescriptors) return absl::OkStatus();
  return ErrnoError(EMFILE, absl::StrFormat("the daemon needs %d descriptors and may open only %d",
                                            kLeastDescriptors, limit.rlim_max));
}

// A thread that is stuck in the driver or in a look-up cannot be joined, and must not keep a daemon
// that has already said goodbye.
void ExitAnywaySoon(const absl::Status& outcome = absl::OkStatus()) {
  std::thread([outcome] {
    std::this_thread::sleep_for(std::chrono::milliseconds(1500));
    if (!outcome.ok()) LogError(std::string(outcome.message()));
    LogWarning("a call to the driver or the system has not returned; exiting without it");
    FlushLog();
    std::_Exit(outcome.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
  }).detach();
}

// Wires the parts together, and carries the core's effects to them.
class Daemon final : public core::Effects {
 public:
  Daemon(EventLoop& loop, Instance& instance, Config config, core::Settings settings,
         state::Baseline baseline, const std::string& socket)
      : loop_(loop),
        instance_(instance),
        config_(std::move(config)),
        settings_(std::move(settings)),
        broker_(settings_, SystemClock(), *this),
        store_(state::StateFilePath(config_.state_dir, socket),
               [&loop](EventLoop::Task task) { loop.Post(std::move(task)); }),
        domains_(broker_, store_, std::move(baseline)) {}

  absl::Status Run(device::Devices devices, const std::string& socket, Reloader::Load reload) {
    MB_RETURN_IF_ERROR(StartDomains(store_, domains_));
    reloader_.emplace(loop_, config_, device::Describe(devices), domains_, std::move(reload),
                      [this](const absl::Status& outcome) { OnReloaded(outcome); });
    reloader_->Add([this](const Config& next) { return listeners_.Prepare(next); });
    const absl::StatusOr<Reloader::Commit> serve_metrics = metrics_.Prepare(config_.metrics);
    if (serve_metrics.ok()) (*serve_metrics)();
    reloader_->Add([this](const Config& next) { return metrics_.Prepare(next.metrics); });
    for (DeviceIndex i = 0; i < devices.size(); ++i) {
      MB_RETURN_IF_ERROR(OpenRings(FolderOf(socket), i));
      MB_RETURN_IF_ERROR(
          devices_.Start(std::move(devices[i]), settings_.devices[i].budget, config_.backing));
    }
    MB_RETURN_IF_ERROR(devices_.AwaitStart());
    MB_RETURN_IF_ERROR(recovery_.Restore(socket, broker_, processes_, buffers_.TakeStored()));
    buffers_.DropUnclaimed();
    SettleRestoredDomains(domains_);
    SettleOperators();
    if (!serve_metrics.ok()) {
      // Running jobs need their daemon more than it needs its port.
      if (!broker_.HasClients()) return serve_metrics.status();
      LogError(std::string(serve_metrics.status().message()) + "; a reload tries again");
    }
    MB_RETURN_IF_ERROR(Listen(socket));
    WatchFiles(socket);
    broker_service_.AddTo(routes_);
    admin_service_.AddTo(routes_);
    shared_service_.AddTo(routes_);
    listener_service_.AddTo(routes_);
    // Last, because from here on only the loop can stop it.
    MB_ASSIGN_OR_RETURN(transport_, Transport::Start(loop_, routes_, [this](int fd) {
                          return connections_.Find(fd);
                        }));
    LogInfo(absl::StrFormat("membrokerd %s (pid %d) serves %s", MEMBROKER_VERSION, getpid(),
                            Quote(socket)));
    supervisor_.OnReady(socket);
    if (const std::optional<Duration> span = config_.exit_when_idle) {
      idle_watch_.emplace(
          loop_, socket, *span,
          [this] {
            return connections_.TakeUsed() || broker_.HasClients() || broker_.NeedsSharedBuffers();
          },
          [this, span] {
            Stop("shutting down after " + FormatDuration(*span) + " without a client");
          });
    }
    loop_.Run([this] {
      if (broker_.NextTick() <= SystemClock().Now()) broker_.OnTick();
      return broker_.NextTick();
    });
    return files_.displaced();
  }

  void Reply(core::CallId call, core::Answer answer) override {
    if (!shared_service_.Reply(call, answer)) broker_service_.Reply(call, answer);
  }
  void Record(RingKind ring, const Event& event) override {
    events_.Record(ring, event);
    metrics_.Count(ring, event);
  }
  void Notify(ClientId client, const core::Notice& notice) override {
    links_.Notify(client, ToWire(notice));
    if (const auto* ask = std::get_if<core::Pressure>(&notice))
      devices_.ExpectHandover(ask->device);
  }
  void Create(DeviceIndex device, core::OrderId order,
              const std::vector<core::NewSegment>& segments, Backing backing) override {
    devices_.Create(device, order, segments, backing);
  }
  void Release(DeviceIndex device, ChargeId key) override {
    devices_.Release(device, key, buffers_.OnRelease(key));
  }
  void Sample(DeviceIndex device) override { devices_.Sample(device); }
  bool Append(const std::vector<core::Record>& changes) override {
    return recovery_.Append(changes);
  }
  core::Rewritten Rewrite(core::RecordSource state) override { return recovery_.Rewrite(state); }

 private:
  absl::Status OpenRings(const std::string& folder, DeviceIndex device) {
    const std::string& uuid = settings_.devices[device].uuid;
    MB_RETURN_IF_ERROR(events_.Open(
        folder, {RingKind::kFailures, device, uuid, config_.failure_ring}, config_.admin_group));
    return events_.Open(folder, {RingKind::kActivity, device, uuid, config_.activity_ring},
                        config_.admin_group);
  }

  absl::Status Listen(const std::string& socket) {
    const sigset_t handled = HandledSignals();
    UniqueFd signals(signalfd(-1, &handled, SFD_NONBLOCK | SFD_CLOEXEC));
    if (!signals) return ErrnoError(errno, "cannot watch for signals");
    MB_ASSIGN_OR_RETURN(signals_, loop_.Add(std::move(signals), EPOLLIN, [this] { OnSignal(); }));

    MB_RETURN_IF_ERROR(listeners_.Start(socket, config_));
    // The main socket comes last: once it answers, everything is there.
    MB_ASSIGN_OR_RETURN(UniqueFd tickets,
                        instance_.Listen(DescriptorSocketPath(socket), SOCK_SEQPACKET));
    MB_RETURN_IF_ERROR(descriptors_.Start(std::move(tickets)));
    MB_ASSIGN_OR_RETURN(UniqueFd calls, instance_.Listen(socket, SOCK_STREAM));
    return connections_.Start(std::move(calls));
  }

  void WatchFiles(const std::string& socket) {
    files_.Add([this] {
      recovery_.Repair(broker_);
      return absl::OkStatus();
    });
    files_.Add([this] { return events_.Repair(); });
    if (const std::string path = state::StateFilePath(config_.state_dir, socket);
        FolderOf(path) == FolderOf(socket)) {
      files_.Add([this, path] {
        RestoreStoredState(path);
        return absl::OkStatus();
      });
    }
    files_.Add([this] {
      listeners_.Repair();
      return absl::OkStatus();
    });
    files_.Add([this, socket] {
      return RestoreSockets(instance_, socket, {}, connections_, descriptors_);
    });
    files_.Start();
  }

  void RestoreStoredState(const std::string& path) {
    const auto missing = [this, path] {
      return access(path.c_str(), F_OK) != 0 &&
             state::EncodeStoredState(store_.state()) != state::EncodeStoredState({});
    };
    if (!missing()) return;
    // The file's first write may still be under way.
    store_.Sync([this, path, missing](const absl::Status& earlier_writes) {
      if (!earlier_writes.ok() || !missing() || !files_.EnsureLock()) return;
      store_.Change([](state::StoredState& /*unchanged*/) {});
      store_.Sync([path](const absl::Status& stored) {
        stored.ok() ? LogRestoredFile(path) : LogError(std::string(stored.message()));
      });
    });
  }

  void Redeem(core::ProcessId process, ChargeId segment, const DescriptorServer::Found& found) {
    const ChargeId key = broker_.MemoryOf(process, segment).value_or(ChargeId{});
    if (const device::Descriptor inherited = buffers_.Find(key)) return found(inherited);
    devices_.Export(key, found);
  }

  void OnDeath(core::ProcessId process) {
    broker_.OnDeath(process);
    links_.DropEnded(process);
    evictor_.OnDeath(process);
    doorman_.OnDeath(process);
  }

  void OnSignal() {
    signalfd_siginfo signal{};
    if (read(signals_->fd(), &signal, sizeof signal) != sizeof signal) return;
    if (signal.ssi_signo == SIGHUP) {
      supervisor_.OnReloading();
      return reloader_->Request();
    }
    if (std::cmp_equal(signal.ssi_signo, ReloadRequestSignal())) {
      supervisor_.OnReloading();
      return reloader_->Request(std::bind_front(AnswerReloadRequest, signal.ssi_int));
    }
    Stop(signal.ssi_signo == SIGINT ? "shutting down on SIGINT" : "shutting down on SIGTERM");
  }

  void OnReloaded(const absl::Status& outcome) {
    if (outcome.ok()) {
      const std::vector<Bytes>& budgets = domains_.baseline().budgets();
      for (DeviceIndex i = 0; i < budgets.size(); ++i) devices_.SetBudget(i, budgets[i]);
      doorman_.set_admin_group(config_.admin_group);
      connections_.CloseOutdated();
      SettleOperators();
      events_.LetRead(config_.admin_group);
    }
    ReportReload(outcome, store_, domains_);
    supervisor_.OnReloaded(outcome);
  }

  void SettleOperators() {
    broker_.SetOperators(
        [this](const core::Peer& peer) { return IsOperator(peer, config_.admin_group); });
  }

  void Stop(const std::string& message) {
    if (std::exchange(stopping_, true)) return;
    LogInfo(message);
    supervisor_.OnStopping();
    files_.Stop();
    // The successor needs a journal even if it was deleted a moment ago.
    recovery_.Repair(broker_);
    connections_.Stop();
    descriptors_.Stop();
    listeners_.Stop();
    metrics_.Stop();
    instance_.RemoveSockets();
    broker_.Shutdown();
    ExitAnywaySoon(files_.displaced());
    events_.PumpAll();  // Followers get the records that the core has just made.
    loop_.Post([this] { transport_->Shutdown([this] { loop_.Stop(); }); });
  }

  EventLoop& loop_;
  Instance& instance_;
  Config config_;
  const core::Settings settings_;
  core::Broker broker_;
  state::Store store_;
  state::DomainKeeper domains_;
  DeviceSet devices_{loop_, broker_, config_.driver_timeout};
  BufferDescriptors buffers_{broker_, devices_};
  FileWatch files_{loop_, instance_, [this](const absl::Status& why) {
                     Stop("shutting down: " + std::string(why.message()));
                   }};
  Recovery recovery_{files_};
  EventLog events_{loop_, files_};
  Metrics metrics_{loop_, broker_, settings_.devices,
                   [this](RingKind ring) { return events_.lost(ring); }};
  ClientLinks links_{loop_, broker_};
  ProcessTable processes_{loop_, [this](core::ProcessId process) { OnDeath(process); }};
  Evictor evictor_{loop_, processes_};
  Doorman doorman_{processes_, config_.admin_group};
  Connections connections_{loop_, doorman_, broker_,
                           [this](UniqueFd socket) { transport_->Serve(std::move(socket)); }};
  Routes routes_;
  DescriptorServer descriptors_{loop_, doorman_, routes_, std::bind_front(&Daemon::Redeem, this),
                                std::bind_front(&BufferDescriptors::HandBack, &buffers_)};
  Listeners listeners_{broker_, store_, connections_, descriptors_};
  ListenerService listener_service_{listeners_, store_};
  BrokerService broker_service_{
      broker_, devices_, processes_,
      links_,  events_,  [this](core::ProcessId id) { return connections_.IsConnected(id); }};
  AdminService admin_service_{broker_,  devices_, links_, events_,
                              evictor_, domains_, store_, listeners_};
  SharedService shared_service_{loop_, broker_, devices_, buffers_};
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<EventLoop::Watch> signals_;
  std::optional<IdleWatch> idle_watch_;
  std::optional<Reloader> reloader_;
  Supervisor supervisor_{loop_};
  bool stopping_ = false;
};

}  // namespace

void BlockSignals() {
  const sigset_t handled = HandledSignals();
  pthread_sigmask(SIG_BLOCK, &handled, nullptr);
  // A closed log or a file size limit must be an error, not the end of every client's broker.
  for (const int ignored : {SIGPIPE, SIGXFSZ}) static_cast<void>(std::signal(ignored, SIG_IGN));
}

absl::Status Serve(const Config& config, device::Devices devices, const std::string& socket,
                   bool create_folder, Reloader::Load reload) {
  MB_RETURN_IF_ERROR(RaiseDescriptorLimit());
  MB_ASSIGN_OR_RETURN(core::Settings settings, MakeSettings(config, device::Describe(devices)));
  MB_ASSIGN_OR_RETURN(state::Baseline baseline, MakeBaseline(config, device::Describe(devices)));
  Instance instance;
  MB_RETURN_IF_ERROR(instance.ClaimMain(socket, create_folder));
  MB_ASSIGN_OR_RETURN(const std::unique_ptr<EventLoop> loop, EventLoop::Create());
  Daemon daemon(*loop, instance, config, std::move(settings), std::move(baseline), socket);
  absl::Status outcome = daemon.Run(std::move(devices), socket, std::move(reload));
  if (!outcome.ok()) ExitAnywaySoon(outcome);
  return outcome;
}

}  // namespace mb::server
