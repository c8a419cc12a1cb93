#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "client/cli/demo/subprocess.h"
#include "client/cli/rpc/admin_client.h"

namespace mb::cli {

// Where the demo plays: a private daemon in a temporary folder, and the means to run `membroker`
// commands against it, show them, and check what they did.
// Ownership: the daemon and the folder end with this object.
class DemoSandbox {
 public:
  using Condition = std::function<bool(const v1::DeviceStatus&)>;

  DemoSandbox() = default;
  DemoSandbox(const DemoSandbox&) = delete;
  DemoSandbox& operator=(const DemoSandbox&) = delete;
  ~DemoSandbox();

  absl::Status StartDaemon(bool gpu, const std::string& backing);

  // `command` is the words after "membroker". Spawn does not show it; Start shows it with "&".
  absl::StatusOr<Subprocess> Spawn(const std::string& command) const;
  absl::StatusOr<Subprocess> Start(const std::string& command) const;
  // Shows the command and its output, which must contain `part`, and requires `exit_code`.
  absl::Status Run(const std::string& command, const std::string& expected,
                   int exit_code = 0) const;

  // Waits until `condition` holds on device 0. `outcome` words it for the error.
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

// Prints a process's output, indented under the story.
absl::Status PrintIndented(const std::string& output);

// Shows the process's next line, which must contain `part`.
absl::Status ExpectLine(Subprocess& process, const std::string& expected);

// Shows the rest of the process's output, which must contain `part`, and requires `exit_code`.
absl::Status ExpectExit(Subprocess& process, int exit_code, const std::string& expected = "");

}  // namespace mb::cli
