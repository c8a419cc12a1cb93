#include "daemon/server/lifecycle/journal_recovery.h"

#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "common/os/set_aside.h"
#include "daemon/base/log.h"
#include "daemon/core/broker.h"

namespace mb::server {
namespace {

// Empty if the kernel will not tell. Start times alone then tell processes apart.
std::string BootId() {
  return std::string(absl::StripAsciiWhitespace(
      ReadFileStart("/proc/sys/kernel/random/boot_id", 64).value_or("")));
}

void LogRestored(const core::Broker& broker, size_t living, size_t dead) {
  LogInfo(absl::StrFormat("restored from the journal: %s held; processes: %d alive, %d ended since",
                          FormatBytes(broker.TotalHeld()), living, dead));
}

void LogAbsentDevices(const core::Broker& broker, const core::JournalState& saved) {
  std::map<DeviceIndex, Bytes> charged;
  for (const auto& [client_id, client] : saved.clients) {
    for (const auto& [id, charge] : client.charges) charged[charge.device] += charge.size;
  }
  for (const auto& [device, size] : charged) {
    const std::string& uuid = saved.devices.uuids[device];
    if (broker.FindDevice(uuid).ok()) continue;
    LogWarning(absl::StrFormat(
        "the journal has charges of %s on %s, which this daemon does not serve; they count again "
        "once one does",
        FormatBytes(size), Printable(uuid)));
  }
}

std::map<ChargeId, std::string> KeptBuffers(const core::JournalState& saved) {
  std::map<ChargeId, std::string> names;
  for (const auto& [key, buffer] : saved.buffers) {
    const core::Sealed* sealed = buffer.seal.sealed.get();
    if (sealed != nullptr && sealed->kept && buffer.record.named) {
      names.emplace(sealed->id, buffer.record.name);
    }
  }
  return names;
}

void LogEndedBuffers(const core::Broker& broker, std::map<ChargeId, std::string> kept) {
  for (const core::SharedStatus& buffer : broker.ListShared({.admin = true})) {
    if (buffer.sealed) kept.erase(buffer.sealed->id);
  }
  for (const auto& [id, name] : kept) {
    LogWarning(absl::StrFormat(
        "the kept shared buffer %s ended with the last daemon; fill it again", Quote(name)));
  }
}

std::vector<std::string> GuaranteedJobs(const core::JournalState& saved) {
  std::vector<std::string> names;
  for (const auto& [name, domain] : saved.domains) {
    if (domain.job && domain.settings.min != SizeSpec()) names.push_back(name);
  }
  return names;
}

void LogEndedGuarantees(const core::Broker& broker, const std::vector<std::string>& jobs) {
  for (const std::string& name : jobs) {
    const absl::StatusOr<core::DomainInfo> job = broker.FindDomain(name);
    if (!job.ok() || job->settings.min != SizeSpec()) continue;
    LogWarning(absl::StrFormat("the job %s goes on without its guarantee, which no longer fits",
                               Quote(name)));
  }
}

}  // namespace

absl::Status JournalRecovery::Restore(const std::string& socket, core::Broker& broker,
                                      ProcessTable& processes,
                                      const std::set<ChargeId>& stored_buffers) {
  journal_.emplace(socket + ".journal", BootId());
  MB_ASSIGN_OR_RETURN(state::JournalContents earlier, Read());
  const bool rebooted = earlier.boot_id != journal_->boot_id();
  std::vector<core::ProcessId> dead;
  for (auto& [key, record] : earlier.saved.processes) {
    core::Peer& peer = record.peer;
    peer.process = rebooted ? processes.NewId() : processes.Adopt(peer);
    if (processes.PidOf(peer.process) == 0) dead.push_back(peer.process);
  }
  const size_t living = earlier.saved.processes.size() - dead.size();
  const std::map<ChargeId, std::string> kept = KeptBuffers(earlier.saved);
  const std::vector<std::string> guaranteed = GuaranteedJobs(earlier.saved);
  LogAbsentDevices(broker, earlier.saved);

  if (const absl::Status restored = broker.Restore(std::move(earlier.saved), stored_buffers);
      !restored.ok()) {
    MB_RETURN_IF_ERROR(SetAsideUnusable(restored));
    return broker.Restore({});
  }
  for (const core::ProcessId process : dead) broker.OnDeath(process);

  if (living + dead.size() + kept.size() > 0) LogRestored(broker, living, dead.size());
  LogEndedBuffers(broker, kept);
  LogEndedGuarantees(broker, guaranteed);
  return absl::OkStatus();
}

absl::StatusOr<state::JournalContents> JournalRecovery::Read() const {
  absl::StatusOr<state::JournalContents> contents = journal_->Read();
  if (contents.ok()) return contents;
  if (absl::IsNotFound(contents.status())) return state::JournalContents();
  MB_RETURN_IF_ERROR(SetAsideUnusable(contents.status()));
  return state::JournalContents();
}

absl::Status JournalRecovery::SetAsideUnusable(const absl::Status& why) const {
  const std::string trouble = absl::StrFormat("the journal %s cannot be used: %s",
                                              Printable(journal_->path()), why.message());
  const absl::StatusOr<std::string> aside = journal_->SetAside();
  if (!aside.ok()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s; move it away (%s)", trouble, aside.status().message()));
  }
  LogError(
      absl::StrFormat("%s; it is set aside as %s, and the memory of earlier clients now counts "
                      "as unmanaged",
                      trouble, Printable(*aside)));
  return absl::OkStatus();
}

bool JournalRecovery::Append(const std::vector<core::Record>& changes) {
  return !incomplete_ && files_.EnsureLock() && journal_->Append(changes);
}

void JournalRecovery::Repair(const core::Broker& broker) {
  if (!incomplete_ && !journal_->IsLost()) return;
  Rewrite([&broker](core::RecordSink sink) { broker.DumpState(sink); });
}

core::RewriteResult JournalRecovery::Rewrite(core::RecordSource state) {
  if (!files_.EnsureLock()) {
    // Without the lock the daemon goes on serving running jobs, and keeps no journal. But once
    // another daemon has the socket, this failure keeps the core from answering with any grant.
    incomplete_ = true;
    return {files_.displaced().ok(), files_.displaced()};
  }
  const bool lost = journal_->IsLost();
  if (lost) SetAside(journal_->path()).IgnoreError();
  core::RewriteResult result = journal_->Rewrite(state);
  if (result.written) incomplete_ = false;
  if (result.written && lost) LogRestoredFile(journal_->path());
  if (std::exchange(logged_, result.problem) == result.problem) return result;
  if (result.problem.ok()) {
    LogInfo("the journal has room again");
  } else {
    LogError(std::string(result.problem.message()));
  }
  return result;
}

}  // namespace mb::server
