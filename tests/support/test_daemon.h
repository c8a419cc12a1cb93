#pragma once

#include <csignal>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/backing.h"
#include "common/base/bytes.h"
#include "tests/support/child.h"
#include "tests/support/fake_cuda.h"
#include "tests/support/figures.h"
#include "tests/support/paths.h"
#include "tests/support/temp_dir.h"

namespace mb::test {

enum class TestBackend {
  kHost,
  // The cuda backend on a pretend machine of the daemon's own, for clients that are children.
  kFakeCuda,
  // The cuda backend on this process's driver: FakeCuda::ForThisProcess() if that was called, else
  // the real one.
  kCuda,
};

// What $MEMBROKER_TEST_BACKING says: auto, the default, ipc or vmm. CMake registers the tests that
// depend on the backing again with it set.
BackingPolicy TestPolicy();
// What plain buffers get under that policy.
Backing TestBacking();
// What heaps and shared buffers get.
Backing TestHeapBacking();
std::string NameOf(BackingPolicy policy);

struct DaemonOptions {
  TestBackend backend = TestBackend::kHost;
  // For kHost and kFakeCuda.
  std::vector<Bytes> devices = {GiB(8)};
  // For kFakeCuda: what each context takes.
  Bytes context;
  // The text of a configuration file, if any.
  std::string config;
  Arguments arguments;
  Environment environment;
  BackingPolicy backing = TestPolicy();
};

// The real membrokerd on a private socket, killed at the end of the scope. Whatever goes wrong
// with running it throws, with the daemon's log in the message.
// Threads: the const methods may run on any; start it on one that outlives it.
class TestDaemon {
 public:
  // Returns once the socket accepts connections.
  explicit TestDaemon(DaemonOptions options = {});

  const TempDir& folder() const { return folder_; }
  std::string socket() const { return folder_.Path("broker.sock"); }
  pid_t pid() const { return process_->pid(); }
  std::string Log() const { return process_->err(); }
  // The pretend machine, except with kHost or a real driver.
  FakeCuda& fake_cuda() const;

  void Signal(int signal) const { process_->Signal(signal); }
  // Signals the daemon and returns its exit code, as Child::Wait does.
  std::optional<int> Stop(int signal = SIGTERM, Duration timeout = kPatience);
  // Kills the daemon if it still runs, and starts another with the same options.
  void Restart();

  // What a process needs to use this daemon and its devices.
  Environment environment() const;
  // Starts a program with that environment, to which `options` may add.
  Child Spawn(const Arguments& arguments, ChildOptions options = {}) const;

  // `membroker` with these arguments: started, run to its end, or run and required to succeed.
  Child SpawnCli(Arguments arguments, const ChildOptions& options = {}) const;
  RunResult Cli(Arguments arguments, ChildOptions options = {}) const;
  std::string CliOutput(const Arguments& arguments) const;

  std::vector<DeviceFigures> Status() const;
  DeviceFigures Device(size_t index = 0) const { return Status().at(index); }
  Bytes Held(const std::string& domain, size_t device = 0) const {
    return Device(device).Domain(domain).held;
  }
  // The records of a ring, on every device.
  std::vector<EventRecord> Failures() const { return Events("failures"); }
  std::vector<EventRecord> Activity() const { return Events("activity"); }

 private:
  Arguments CommandLine() const;
  std::vector<EventRecord> Events(const std::string& ring) const;

  DaemonOptions options_;
  TempDir folder_;
  std::unique_ptr<FakeCuda> fake_cuda_;
  std::optional<Child> process_;
};

}  // namespace mb::test
