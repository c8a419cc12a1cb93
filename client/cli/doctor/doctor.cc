#include "client/cli/doctor/doctor.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "client/cli/base/flags.h"
#include "client/cli/base/library_errors.h"
#include "client/cli/base/output.h"
#include "client/cli/doctor/checklist.h"
#include "client/cli/doctor/driver_checks.h"
#include "client/cli/doctor/hardware_checks.h"
#include "client/cli/doctor/slurm_checks.h"
#include "client/cli/pattern/buffer_pattern.h"
#include "client/cli/rpc/admin_client.h"
#include "client/cli/rpc/device_selection.h"
#include "client/cli/run/shim_environment.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/hardware.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"

namespace mb::cli {
namespace {

// The checks that involve the daemon. Each may use what those before it have found.
class DaemonChecks {
 public:
  DaemonChecks(std::string socket, std::string domain)
      : socket_(std::move(socket)), domain_(std::move(domain)) {}

  Finding CheckSocket() const {
    if (const absl::Status path = CheckSocketPath(socket_); !path.ok()) {
      return Finding::Failed(MessageOf(path), "name a shorter path, here and for membrokerd");
    }
    const absl::Status reached = ConnectUnix(socket_, SOCK_STREAM | SOCK_NONBLOCK).status();
    if (!reached.ok()) return Unreachable(reached);
    if (const absl::Status answer = CheckDaemon(socket_); !answer.ok()) {
      return Finding::Failed(
          MessageOf(answer),
          "under systemd, see whether it fails to start (`journalctl -u membroker`); if it is "
          "stopped, continue it (`kill -CONT`); else restart it",
          answer.code());
    }
    const absl::Status second =
        ConnectUnix(DescriptorSocketPath(socket_), SOCK_SEQPACKET | SOCK_NONBLOCK).status();
    if (second.ok()) return Finding::Ok("a daemon answers at " + Quote(socket_));
    return Finding::Failed(
        MessageOf(second),
        "give a container the socket's whole folder rather than the file; if the "
        "file was deleted, the daemon's log says why it has not made it again");
  }

  Finding CheckPermissions() {
    try {
      client_ = membroker::Client::Connect({.socket = socket_, .domain = domain_});
    } catch (const membroker::Error& error) {
      connect_error_.emplace(error);
    }
    if (const auto admin = AdminClient::Connect(socket_); admin.ok()) {
      status_ = (*admin)->GetStatus().value_or(v1::GetStatusResponse());
    }
    if (client_) {
      return Finding::Ok(absl::StrFormat("uid %d may join %s", geteuid(), Quote(client_.domain())));
    }
    if (ConnectErrorMentions("PID namespace") || ConnectErrorMentions("protocol"))
      return Finding::Skipped("see below");
    switch (connect_error_->code()) {
      case MEMBROKER_ERROR_NOT_FOUND:
      case MEMBROKER_ERROR_INVALID_ARGUMENT:
        return Finding::Failed(
            connect_error_->what(),
            "choose one of `membroker domain list`, or make it with `membroker domain set`");
      case MEMBROKER_ERROR_PERMISSION_DENIED:
        return Finding::Failed(connect_error_->what(),
                               "choose another domain with --domain, or ask an operator to add you "
                               "to its users or groups");
      default:
        return Finding::Failed(
            connect_error_->what(),
            "see the daemon's log, and in `membroker status` whether some clients could end");
    }
  }

  Finding CheckVersions() const {
    constexpr const char* kFix =
        "install one release of all three, and restart membrokerd if it was upgraded";
    if (ConnectErrorMentions("protocol")) return Finding::Failed(connect_error_->what(), kFix);
    const std::string daemon = client_ ? client_.info().daemon_version : status_.daemon_version();
    const std::string library = membroker_version();
    const std::string detail =
        absl::StrFormat("membroker %s, libmembroker %s, membrokerd %s", MEMBROKER_VERSION, library,
                        daemon.empty() ? "unknown" : daemon);
    const bool alike = library == MEMBROKER_VERSION && (daemon.empty() || daemon == library);
    return alike ? Finding::Ok(detail)
                 : Finding::Warning(detail + "; only what all of them know will work", kFix);
  }

  Finding CheckNamespaces() const {
    if (ConnectErrorMentions("PID namespace")) {
      return Finding::Failed(connect_error_->what(),
                             "start its container with --pid=host, or hostPID in Kubernetes");
    }
    if (!client_) return Finding::Skipped("this process has not attached");
    std::string detail = "the daemon can watch this process";
    for (const v1::DeviceStatus& device : status_.devices()) {
      for (const v1::ClientStatus& listed : device.clients()) {
        if (listed.id() != client_.info().id || std::cmp_equal(listed.pid(), getpid())) continue;
        detail = absl::StrFormat("the daemon watches this process, pid %d here, as pid %d",
                                 getpid(), listed.pid());
      }
    }
    return Finding::Ok(detail);
  }

  // Allocates one segment, writes it on the device, reads it back and frees it.
  Finding CheckDevice(uint32_t index) const {
    const int device = membroker::DaemonDevice(index);
    const membroker::DeviceInfo info = client_.GetDevice(device);
    if (const std::string unhealthy = WhyUnhealthy(index); !unhealthy.empty()) {
      std::string fix = "see `nvidia-smi` and `dmesg`; the daemon takes it back when it works";
      const std::string steps = ResetSteps(info.uuid);
      if (!absl::StrContains(unhealthy, steps)) fix += "; " + steps;
      return Finding::Failed("it is unhealthy: " + unhealthy, fix);
    }
    const absl::Status tried = CatchLibraryErrors([&] {
      BufferPattern pattern(client_, device);
      // A job's pool ends with it. A segment in the domain's pool would keep the daemon's context.
      const membroker::Client job = client_.StartJob({.name = "doctor"}, {device});
      membroker::Buffer buffer = job.Allocate(kSegmentUnit.count(), {.device = device});
      MB_RETURN_IF_ERROR(pattern.Fill(buffer));
      MB_RETURN_IF_ERROR(pattern.Verify(buffer));
      buffer.Free();
      return absl::OkStatus();
    });
    if (tried.ok()) {
      return Finding::Ok(absl::StrFormat("%s (%s): allocated, wrote, read and freed %s", info.name,
                                         info.uuid, FormatBytes(kSegmentUnit)));
    }
    if (absl::IsResourceExhausted(tried)) {
      return Finding::Failed(
          MessageOf(tried),
          "try again when there is room; `membroker why` and `membroker status` show who has it",
          tried.code());
    }
    if (absl::StrContains(tried.message(), "CUDA_ERROR_DEVICE_UNAVAILABLE")) {
      return Finding::Failed(MessageOf(tried),
                             "no new program can use it now; wait for the one that has it, or set "
                             "the default mode with `sudo nvidia-smi -c DEFAULT`");
    }
    return Finding::Failed(MessageOf(tried),
                           "see the daemon's log, `nvidia-smi` and `dmesg`; where CUDA IPC is at "
                           "fault, start membrokerd with --backing vmm");
  }

  // The device that --device names, or else those that the domain may use and this process can see.
  absl::StatusOr<std::vector<uint32_t>> ChooseDevices(const Flag& named) const {
    std::vector<uint32_t> chosen;
    MB_RETURN_IF_ERROR(CatchLibraryErrors([&]() -> absl::Status {
      if (named) {
        MB_ASSIGN_OR_RETURN(chosen.emplace_back(), FindDevice(client_, *named));
        return absl::OkStatus();
      }
      for (const int device : UsableDevices(client_)) {
        const membroker::DeviceInfo info = client_.GetDevice(device);
        int ordinal = 0;
        // A lost GPU is hidden from every new process, and must not pass unnoticed for that.
        if (membroker_client_find_device(client_.get(), info.uuid, &ordinal) == MEMBROKER_OK ||
            !WhyUnhealthy(info.index).empty()) {
          chosen.push_back(info.index);
        }
      }
      return absl::OkStatus();
    }));
    return chosen;
  }

  std::vector<std::string> ServedUuids() const {
    std::vector<std::string> uuids;
    for (uint32_t index = 0; index < client_.info().device_count; ++index) {
      uuids.emplace_back(client_.GetDevice(membroker::DaemonDevice(index)).uuid);
    }
    return uuids;
  }

  bool attached() const { return static_cast<bool>(client_); }
  bool on_host() const {
    if (client_) {
      return client_.GetDevice(membroker::DaemonDevice(0)).backend == MEMBROKER_BACKEND_HOST;
    }
    return status_.devices_size() > 0 && status_.devices(0).device().backend() == v1::BACKEND_HOST;
  }

 private:
  static std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

  bool ConnectErrorMentions(const char* cause) const {
    return connect_error_ && connect_error_->code() == MEMBROKER_ERROR_FAILED_PRECONDITION &&
           absl::StrContains(connect_error_->what(), cause);
  }

  std::string WhyUnhealthy(uint32_t index) const {
    const auto place = static_cast<int>(index);
    return place < status_.devices_size() ? status_.devices(place).unhealthy() : "";
  }

  Finding Unreachable(const absl::Status& error) const {
    if (absl::IsPermissionDenied(error)) {
      return Finding::Failed(
          MessageOf(error),
          absl::StrFormat("ask its owner to let uid %d enter %s and write to the socket", geteuid(),
                          Quote(std::filesystem::path(socket_).parent_path().string())));
    }
    struct stat file {};
    const bool exists = stat(socket_.c_str(), &file) == 0;
    std::string fix = AdviceForAbsentDaemon(socket_);
    if (!exists && socket_ == kSystemSocket && !NodeHasDaemon()) {
      fix += "; or check your own daemon, with `membroker run -- membroker doctor`";
    } else if (exists) {
      fix =
          S_ISSOCK(file.st_mode)
              ? "its daemon has died; see why in the log (`journalctl -u membroker`), and start it"
              : "this is not a socket; name the daemon's own, which ends in .sock";
    }
    return Finding::Failed(MessageOf(error), fix, absl::StatusCode::kUnavailable);
  }

  const std::string socket_;
  const std::string domain_;
  membroker::Client client_;
  std::optional<membroker::Error> connect_error_;  // Set if CheckPermissions could not attach.
  v1::GetStatusResponse status_;                   // Empty if the socket has no Admin service.
};

Finding CheckShim() {
  const absl::Status found = PreloadWithShim().status();
  if (found.ok()) return Finding::Ok("`membroker run` finds the library that it preloads");
  return Finding::Warning(std::string(found.message()),
                          "`membroker run` and `env` need it; install membroker whole");
}

absl::Status RunChecks(DaemonChecks& daemon, const Flag& device, Checklist& list) {
  if (list.Run("socket", [&daemon] { return daemon.CheckSocket(); })) {
    list.Run("permissions", [&daemon] { return daemon.CheckPermissions(); });
    if (list.hung()) return absl::OkStatus();
    list.Add("versions", daemon.CheckVersions());
    list.Add("namespaces", daemon.CheckNamespaces());
  }
  list.Add("preload", CheckShim());
  bool has_memory = true;
  if (daemon.on_host()) {
    for (const char* name : {"driver", "nvml"}) {
      list.Add(name, Finding::Skipped("the daemon hands out host memory"));
    }
  } else {
    has_memory = list.Run("driver", CheckDriver);
    list.Run("nvml", CheckNvml);
    if (has_memory && !list.hung()) list.Run("modes", CheckGpuModes);
    if (has_memory && !list.hung() && daemon.attached()) {
      list.Run("gpus", [served = daemon.ServedUuids()] { return CheckAllGpusServed(served); });
    }
  }
  if (!daemon.attached() || !has_memory) {
    list.Add("allocation", Finding::Skipped("mend the failures above first"));
    return absl::OkStatus();
  }
  MB_ASSIGN_OR_RETURN(const std::vector<uint32_t> devices, daemon.ChooseDevices(device));
  if (devices.empty()) {
    list.Add("allocation",
             Finding::Failed("this process sees none of the devices that its domain may use",
                             "compare CUDA_VISIBLE_DEVICES, here and for membrokerd, with the "
                             "UUIDs in `membroker status`"));
  }
  for (const uint32_t index : devices) {
    list.Run(absl::StrFormat("device %d", index),
             [&daemon, index] { return daemon.CheckDevice(index); });
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Doctor(const std::string& socket, const DoctorFlags& flags) {
  Duration timeout = std::chrono::seconds(30);
  if (flags.timeout) {
    MB_ASSIGN_OR_RETURN(timeout, TimeFlag("--timeout", *flags.timeout));
    if (timeout == Duration::zero())
      return BadValue("--timeout", *flags.timeout, "must be above 0");
  }
  if (flags.device) MB_RETURN_IF_ERROR(DeviceFlag("--device", *flags.device).status());
  MB_ASSIGN_OR_RETURN(std::string domain, ChooseDomain(flags.domain, socket));

  DaemonChecks daemon(ClientSocketPath(socket), std::move(domain));
  Checklist list(timeout);
  absl::Status outcome = RunChecks(daemon, flags.device, list);
  if (outcome.ok()) {
    CheckSlurm(socket, flags.slurm_settings, list);
    outcome = list.Conclude();
  }
  if (!list.hung()) return outcome;
  // A thread is still in the driver, where destructors and exit handlers would wait for it.
  Warn(std::string(outcome.message()));
  std::_Exit(EXIT_FAILURE);
}

}  // namespace mb::cli
