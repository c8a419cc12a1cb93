#include "tests/support/test_daemon.h"

#include <sys/socket.h>

#include <cstdlib>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"
#include "tests/fake_cuda/machine.h"

namespace mb::test {

BackingPolicy TestPolicy() {
  const char* name = std::getenv("MEMBROKER_TEST_BACKING");
  for (const auto policy : {BackingPolicy::kAuto, BackingPolicy::kIpc, BackingPolicy::kVmm}) {
    if (name == nullptr || name == NameOf(policy)) return policy;
  }
  throw std::invalid_argument(
      absl::StrCat("MEMBROKER_TEST_BACKING is '", name, "'; use 'auto', 'ipc' or 'vmm'"));
}

Backing TestBacking() {
  return TestPolicy() == BackingPolicy::kVmm ? Backing::kVmm : Backing::kIpc;
}

Backing TestHeapBacking() {
  return TestPolicy() == BackingPolicy::kIpc ? Backing::kIpc : Backing::kVmm;
}

std::string NameOf(BackingPolicy policy) {
  if (policy == BackingPolicy::kAuto) return "auto";
  return policy == BackingPolicy::kVmm ? "vmm" : "ipc";
}

TestDaemon::TestDaemon(DaemonOptions options) : options_(std::move(options)) {
  if (options_.backend == TestBackend::kFakeCuda) {
    fake_cuda_ = std::make_unique<FakeCuda>(options_.devices, options_.context);
  }
  Restart();
}

FakeCuda& TestDaemon::fake_cuda() const {
  if (fake_cuda_) return *fake_cuda_;
  if (options_.backend == TestBackend::kCuda && std::getenv(fake_cuda::kFolderVariable)) {
    return FakeCuda::ForThisProcess();
  }
  throw std::logic_error("this daemon does not use the stand-in driver");
}

Arguments TestDaemon::CommandLine() const {
  const bool host = options_.backend == TestBackend::kHost;
  Arguments line = {DaemonProgram(), "--socket", socket(), "--backend", host ? "host" : "cuda"};
  if (host) {
    const auto count = [](std::string* out, Bytes size) { absl::StrAppend(out, size.count()); };
    line.insert(line.end(), {"--host-devices", absl::StrJoin(options_.devices, ",", count)});
  }
  if (options_.backing != BackingPolicy::kAuto) {
    line.insert(line.end(), {"--backing", NameOf(options_.backing)});
  }
  if (!options_.config.empty()) {
    line.insert(line.end(), {"--config", folder_.Write("membroker.toml", options_.config)});
  }
  line.insert(line.end(), options_.arguments.begin(), options_.arguments.end());
  return line;
}

void TestDaemon::Restart() {
  process_.reset();
  process_.emplace(Spawn(CommandLine(), {.environment = options_.environment}));
  bool serving = false;
  const auto settled = [&] {
    serving = ConnectUnix(socket(), SOCK_STREAM).ok();
    return serving || process_->Wait(Duration::zero()).has_value();
  };
  if (!Eventually(settled) || !serving) {
    throw std::runtime_error("membrokerd did not start:\n" + Log());
  }
}

std::optional<int> TestDaemon::Stop(int signal, Duration timeout) {
  Signal(signal);
  return process_->Wait(timeout);
}

Environment TestDaemon::environment() const {
  Environment environment = fake_cuda_ ? fake_cuda_->environment() : Environment();
  environment[kSocketVariable] = socket();
  return environment;
}

Child TestDaemon::Spawn(const Arguments& arguments, ChildOptions options) const {
  options.environment.merge(environment());
  return Child(arguments, options);
}

Child TestDaemon::SpawnCli(Arguments arguments, const ChildOptions& options) const {
  arguments.insert(arguments.begin(), CliProgram());
  return Spawn(arguments, options);
}

RunResult TestDaemon::Cli(Arguments arguments, ChildOptions options) const {
  arguments.insert(arguments.begin(), CliProgram());
  options.environment.merge(environment());
  return RunProgram(arguments, options);
}

std::string TestDaemon::CliOutput(const Arguments& arguments) const {
  const RunResult result = Cli(arguments);
  if (result.exit_code == 0) return result.out;
  throw std::runtime_error(absl::StrCat("membroker ", absl::StrJoin(arguments, " "),
                                        " exited with ", result.exit_code, ":\n", result.err,
                                        "\nmembrokerd's log:\n", Log()));
}

std::vector<DeviceFigures> TestDaemon::Status() const {
  return ParseStatus(CliOutput({"status", "--json"}));
}

std::vector<EventRecord> TestDaemon::Events(const std::string& ring) const {
  return ParseEvents(CliOutput({"events", "--ring", ring, "--json"}));
}

}  // namespace mb::test
