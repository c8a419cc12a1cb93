// `membroker demo`: a scripted tour that runs real commands against a private daemon.

#include <csignal>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/interrupts.h"
#include "client/cli/base/output.h"
#include "client/cli/demo/demo_sandbox.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/driver.h"

namespace mb::cli {
namespace {

constexpr int kRefusedExitCode = 3;

absl::Status FindGpu() {
  MB_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  int count = 0;
  MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGetCount(&count), "cuDeviceGetCount"));
  return count > 0 ? absl::OkStatus() : absl::NotFoundError("the NVIDIA driver lists none");
}

// The demo's scenes, in order. Each prints what is about to happen, does it, and checks the
// outcome.
class DemoScript {
 public:
  explicit DemoScript(std::string backing) : backing_(std::move(backing)) {}

  absl::Status Play() {
    for (const auto scene :
         {&DemoScript::StartDaemon, &DemoScript::SetCaps, &DemoScript::HitCap, &DemoScript::Recover,
          &DemoScript::WaitAndKill, &DemoScript::ShowRefusals, &DemoScript::Finish}) {
      MB_RETURN_IF_ERROR((this->*scene)());
    }
    return Print("\nEvery outcome was as it should be. `membroker --help` lists the commands.\n");
  }

 private:
  absl::Status Narrate(const std::string& text) {
    return Print(absl::StrCat("\n", ++scene_, ". ", text, "\n"));
  }

  absl::Status StartDaemon() {
    const absl::Status gpu = FindGpu();
    MB_RETURN_IF_ERROR(
        Print(gpu.ok() ? "Starting a private membrokerd on this machine's GPU.\n"
                       : absl::StrCat("There is no GPU: ", gpu.message(),
                                      ".\nStarting a private membrokerd on the host backend, where "
                                      "shared memory stands in for one.\n")));
    return sandbox_.StartDaemon(gpu.ok(), backing_);
  }

  absl::Status SetCaps() {
    MB_RETURN_IF_ERROR(Narrate("Processes get their memory from a domain, which may have a cap."));
    MB_RETURN_IF_ERROR(sandbox_.Run("domain set training --max 128MiB", "128 MiB"));
    return sandbox_.Run("domain set serving --max 64MiB", "64 MiB");
  }

  absl::Status HitCap() {
    MB_RETURN_IF_ERROR(
        Narrate("One trainer takes memory and writes to it. A second hits the cap."));
    MB_ASSIGN_OR_RETURN(Subprocess trainer, sandbox_.Start("hold --domain training --size 96MiB"));
    MB_RETURN_IF_ERROR(ExpectLine(trainer, "held 96 MiB"));
    first_trainer_.emplace(std::move(trainer));
    return sandbox_.Run("hold --domain training --size 64MiB", "training", kRefusedExitCode);
  }

  absl::Status Recover() {
    MB_RETURN_IF_ERROR(Narrate("A server hits its cap too, but its failure callback makes room."));
    MB_ASSIGN_OR_RETURN(Subprocess server, sandbox_.Spawn("demo --play-server"));
    for (const char* expected : {"cache", "callback", "granted"}) {
      MB_RETURN_IF_ERROR(ExpectLine(server, expected));
    }
    survivors_.push_back(std::move(server));
    return absl::OkStatus();
  }

  absl::Status WaitAndKill() {
    MB_RETURN_IF_ERROR(Narrate("A request may wait instead of failing."));
    MB_ASSIGN_OR_RETURN(Subprocess waiter,
                        sandbox_.Start("hold --domain training --size 64MiB --wait 1m"));
    MB_RETURN_IF_ERROR(sandbox_.Await("the request waits", [](const v1::DeviceStatus& device) {
      return device.waiters_size() == 1;
    }));
    MB_RETURN_IF_ERROR(sandbox_.Run("status", "WAITING"));

    MB_RETURN_IF_ERROR(
        Narrate("The first trainer is killed. Its memory goes to the one that waits."));
    MB_RETURN_IF_ERROR(PrintIndented(absl::StrCat("$ kill -KILL ", first_trainer_->pid())));
    first_trainer_->Signal(SIGKILL);
    MB_RETURN_IF_ERROR(ExpectExit(*first_trainer_, 128 + SIGKILL));
    MB_RETURN_IF_ERROR(ExpectLine(waiter, "held 64 MiB"));
    survivors_.push_back(std::move(waiter));
    return absl::OkStatus();
  }

  absl::Status ShowRefusals() {
    MB_RETURN_IF_ERROR(Narrate("Every refusal is on record, even after its processes have gone."));
    MB_RETURN_IF_ERROR(sandbox_.Run("events", "retry"));
    return sandbox_.Run("why training", "128 MiB");
  }

  absl::Status Finish() {
    MB_RETURN_IF_ERROR(Narrate("The survivors verify their memory, free it and exit."));
    for (const Subprocess& survivor : survivors_) survivor.Signal(SIGTERM);
    for (Subprocess& survivor : survivors_) MB_RETURN_IF_ERROR(ExpectExit(survivor, 0));
    MB_RETURN_IF_ERROR(sandbox_.Await("all memory came back", [](const v1::DeviceStatus& device) {
      return device.held_bytes() == 0;
    }));
    return PrintIndented("Their data was intact, and nothing is held any more.");
  }

  const std::string backing_;
  // Declared before the clients, so that they are destroyed before their daemon.
  DemoSandbox sandbox_;
  std::optional<Subprocess> first_trainer_;
  std::vector<Subprocess> survivors_;
  int scene_ = 0;
};

}  // namespace

absl::Status Demo(const std::string& backing) {
  if (!absl::EqualsIgnoreCase(backing, "auto") && !absl::EqualsIgnoreCase(backing, "ipc") &&
      !absl::EqualsIgnoreCase(backing, "vmm")) {
    return absl::InvalidArgumentError("--backing " + Quote(backing) + ": use auto, ipc or vmm");
  }
  MB_RETURN_IF_ERROR(CatchInterrupts());
  std::signal(SIGCHLD, SIG_DFL);  // If the parent ignored it, exit codes would be lost.
  absl::Status status = DemoScript(backing).Play();
  if (status.ok() || absl::IsCancelled(status)) return status;
  // Whatever the cause, it is the demo that failed, not its usage or the user's daemon.
  return absl::InternalError(absl::StrCat("the demo stopped: ", status.message()));
}

}  // namespace mb::cli
