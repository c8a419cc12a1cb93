#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "client/cli/demo/subprocess.h"
#include "client/cli/rpc/admin_client.h"

namespace mb::cli {

// A private daemon in a temporary folder, for `membroker demo`. It runs `membroker` commands
// against that daemon, prints them as a shell session would, and checks their results.
// Ownership: the destructor kills the daemon and removes the folder.
class DemoSandbox {
 public:
  using Condition = std::function<bool(const v1::DeviceStatus&)>;

  DemoSandbox() = default;
  DemoSandbox(const DemoSandbox&) = delete;
  DemoSandbox& operator=(const DemoSandbox&) = delete;
  ~DemoSandbox();

  // Starts the daemon, on the host backend unless `gpu`, and waits until it answers.
  absl::Status StartDaemon(bool gpu, const std::string& backing);

  // These two start `command`, the words after "membroker", in the background. Start() also prints
  // the command line; Spawn() does not.
  absl::StatusOr<Subprocess> Spawn(const std::string& command) const;
  absl::StatusOr<Subprocess> Start(const std::string& command) const;
  // Runs `command` to its end, and prints it and its output. Fails unless it exits with `exit_code`
  // and the output contains `expected`.
  absl::Status Run(const std::string& command, const std::string& expected,
                   int exit_code = 0) const;

  // Waits until `condition` holds on device 0. `outcome` describes the condition in the error for a
  // timeout.
  absl::Status Await(const std::string& outcome, const Condition& condition);

 private:
  absl::Status MakeFolder();
  absl::Status AwaitDaemon();
  std::string socket() const { return folder_ + "/broker.sock"; }

  std::string program_;
  std::string folder_;
  std::optional<Subprocess> daemon_;
  std::unique_ptr<AdminClient> admin_;
};

// Prints a process's output, indented to set it off from the demo's narration.
absl::Status PrintIndented(const std::string& output);

// Prints the process's next line, and fails unless that contains `expected`.
absl::Status ExpectLine(Subprocess& process, const std::string& expected);

// Waits for the process to exit, and prints the rest of its output. Fails unless it exits with
// `exit_code` and that output contains `expected`.
absl::Status ExpectExit(Subprocess& process, int exit_code, const std::string& expected = "");

}  // namespace mb::cli
