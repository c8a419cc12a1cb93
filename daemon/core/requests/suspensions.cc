#include "daemon/core/requests/suspensions.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::core {
namespace {

// Each open call is looked at after every event.
constexpr size_t kMostOpenCalls = 256;

absl::Status CheckOwner(const Peer& actor, uint32_t owner, const std::string& what) {
  if (actor.admin || actor.uid == owner) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "%s is another user's; only its owner and operators may suspend or resume it", what));
}

std::string CauseOf(const CoreState& state, SpillOutcome outcome) {
  switch (outcome) {
    case SpillOutcome::kBusy:
      return "its work on the GPU did not pause, as in a graph capture or a long kernel";
    case SpillOutcome::kHostBudget:
      return absl::StrFormat("the host budget of %s is used up; raise host_budget in [spill]",
                             FormatBytes(state.settings.spill.host_budget));
    case SpillOutcome::kHostFull:
      return "the node, or the process's cgroup, has too little memory";
    default:
      return "a call to the driver or the kernel failed in it; no data was lost";
  }
}

absl::Status CannotSuspend(const ClientDeviceState& client_device, const std::string& cause) {
  return absl::FailedPreconditionError(
      absl::StrFormat("pid %d could not be suspended, and keeps %s on device %d: %s",
                      PeerOf(*client_device.client).pid, FormatBytes(client_device.account.held()),
                      client_device.device, cause));
}

}  // namespace

absl::Status Suspensions::Suspend(CallId call, const Subject& subject, const Peer& actor) {
  MB_ASSIGN_OR_RETURN(const Target target, FindTarget(subject, actor));
  if (!state_.settings.spill.enabled) {
    return absl::FailedPreconditionError(
        "spilling is off; set enabled = true in the configuration's [spill], and reload it");
  }
  if (!actor.admin && open_.size() >= kMostOpenCalls) {
    return absl::OutOfRangeError(
        absl::StrFormat("%d suspensions are under way; wait for some", open_.size()));
  }
  open_.push_back({.call = call,
                   .target = target,
                   .was_suspended = SetSuspended(target, true),
                   .gives_up = After(state_.now, state_.settings.timing.suspend)});
  return absl::OkStatus();
}

absl::StatusOr<Resumed> Suspensions::Resume(const Subject& subject, const Peer& actor) {
  MB_ASSIGN_OR_RETURN(const Target target, FindTarget(subject, actor));
  const Domain* outer = target.job.empty() ? ClientsOf(target).front()->domain
                                           : domains_.all().at(target.job)->parent;
  if (IsSuspended(*outer)) {
    while (!outer->suspended) outer = outer->parent;
    return absl::FailedPreconditionError(
        absl::StrFormat("it is part of the suspended job %s; use `membroker resume %s`",
                        Quote(outer->name), outer->name));
  }
  bool was_suspended = SetSuspended(target, false);
  for (const Client* client : ClientsOf(target)) {
    if (client->suspended)
      was_suspended |= SetSuspended({"", client->process->peer.process}, false);
  }
  return Resumed{target.job, was_suspended};
}

absl::StatusOr<Suspensions::Target> Suspensions::FindTarget(const Subject& subject,
                                                            const Peer& actor) const {
  if (const auto* name = std::get_if<std::string>(&subject)) {
    MB_ASSIGN_OR_RETURN(const Domain* job, domains_.Find(*name));
    if (!job->job) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s is a domain and no job; name a job or a pid from `membroker status`", Quote(*name)));
    }
    MB_RETURN_IF_ERROR(CheckOwner(actor, job->owner, Quote(*name)));
    return Target{.job = *name};
  }
  const auto* pid = std::get_if<uint32_t>(&subject);
  if (pid == nullptr) return absl::InvalidArgumentError("name a pid or a job");
  for (const auto& [id, process] : clients_.processes()) {
    if (process.peer.pid != *pid) continue;
    for (const auto& [client_id, client] : process.clients) {
      if (client->made_job && !client->ended) return FindTarget(client->domain->name, actor);
    }
    // A container's uid is not the node's user of that number.
    const uint32_t owner = process.peer.listener_domain.empty() ? process.peer.uid : kNoOwner;
    MB_RETURN_IF_ERROR(CheckOwner(actor, owner, absl::StrFormat("pid %d", *pid)));
    return Target{.process = id};
  }
  return absl::NotFoundError(
      absl::StrFormat("the daemon has no client for pid %d; `membroker status` lists them", *pid));
}

std::vector<Client*> Suspensions::ClientsOf(const Target& target) const {
  std::vector<Client*> found;
  for (const auto& [process_id, process] : clients_.processes()) {
    for (const auto& [id, client] : process.clients) {
      if (target.job.empty() ? process_id == target.process
                             : IsInDomain(client->domain->name, target.job)) {
        found.push_back(client);
      }
    }
  }
  return found;
}

bool Suspensions::SetSuspended(const Target& target, bool suspended) {
  bool before = false;
  if (target.job.empty()) {
    for (Client* client : ClientsOf(target)) {
      before |= std::exchange(client->suspended, suspended);
      state_.changes.clients.push_back(client->id);
    }
  } else if (const auto job = domains_.all().find(target.job); job != domains_.all().end()) {
    before = std::exchange(job->second->suspended, suspended);
    state_.changes.domains.push_back(target.job);
  }
  queue_.OnLimitsChanged();
  return before;
}

void Suspensions::Advance() {
  for (auto open = open_.begin(); open != open_.end();) {
    const absl::StatusOr<bool> done = Advance(*open);
    if (done.ok() && !*done) {
      ++open;
      continue;
    }
    if (absl::IsFailedPrecondition(done.status()) && !open->was_suspended) {
      SetSuspended(open->target, false);
    }
    state_.Reply(open->call, done.ok() ? Answer(ReportOf(*open)) : Answer(done.status()));
    open = open_.erase(open);
  }
}

absl::StatusOr<bool> Suspensions::Advance(OpenCall& open) {
  const std::vector<Client*> clients = ClientsOf(open.target);
  if (clients.empty()) return absl::NotFoundError("it ended while it was being suspended");
  if (std::none_of(clients.begin(), clients.end(),
                   [](const Client* client) { return IsSuspended(*client); })) {
    return absl::AbortedError("it was resumed before all of its memory had moved");
  }
  bool all_done = true;
  for (Client* client : clients) {
    for (ClientDeviceState& client_device : client->per_device) {
      if (!client_device.present) continue;
      const auto [entry, is_new] = open.progress.try_emplace(
          {client->id, client_device.device}, Progress{client_device.account.spilled()});
      if (is_new) client_device.spill.retry_at = {};
      if (!entry->second.done) {
        MB_ASSIGN_OR_RETURN(entry->second.done, Advance(open, client_device, entry->second));
      }
      all_done &= entry->second.done;
    }
  }
  return all_done;
}

absl::StatusOr<bool> Suspensions::Advance(const OpenCall& open, ClientDeviceState& client_device,
                                          Progress& progress) {
  const SpillState& spill = client_device.spill;
  if (Raw(progress.ask) != 0 && spill.answered == progress.ask) {
    if (spill.outcome == SpillOutcome::kDone) return true;
    if (spill.outcome != SpillOutcome::kBusy || state_.now >= open.gives_up) {
      return CannotSuspend(client_device, CauseOf(state_, spill.outcome));
    }
  }
  if (spill.ask) {
    if (!spill.ask->overdue) return false;
    return CannotSuspend(client_device, "it does not answer; see whether it is stopped");
  }
  const Bytes most =
      std::min(client_device.reserved, spills_.AboveMins(client_device, /*beneficiary=*/nullptr));
  if (!MaySpill(state_, *client_device.client)) return true;
  if (most.zero()) {
    // What is above a min may all be allowed to another process, which need not use it.
    return client_device.reserved.zero() ||
           spills_.Coming(client_device.device, state_.devices[client_device.device].account)
               .zero();
  }
  if (state_.now < spill.retry_at) {
    spills_.WakeAt(spill.retry_at);
    return false;
  }
  if (!spills_.MakeHostRoom(client_device, std::min(most, spill.movable), HostShare::kOrdinary)) {
    progress.ask =
        spills_.Ask(client_device, most, most, HostShare::kOrdinary, /*even_if_busy=*/true);
  }
  return false;
}

Suspended Suspensions::ReportOf(const OpenCall& open) const {
  Suspended report{.job = open.target.job};
  for (const auto& [key, progress] : open.progress) {
    const Client* client = clients_.WithId(key.first);
    if (client == nullptr) continue;
    const ClientDeviceState& client_device = client->per_device[key.second];
    const Account& account = client_device.account;
    if (account.held().zero() && account.spilled().zero()) continue;
    std::string why = UnmovableOf(state_, client_device).why;
    if (MaySpill(state_, *client) && !client_device.spill.movable.zero() &&
        !spills_.AboveMins(client_device, nullptr).unlimited()) {
      why = "nothing is spilled below a min";
    } else if (why.empty() && !account.held().zero()) {
      why = "reserved for its next allocations";
    }
    report.processes.push_back({PeerOf(*client).pid, key.second, account.spilled(),
                                account.spilled() - progress.spilled_before, account.held(),
                                std::move(why)});
  }
  return report;
}

void Suspensions::Abandon(CallId call, const absl::Status& why) {
  open_.remove_if([&](const OpenCall& open) {
    if (open.call != call) return false;
    if (!open.was_suspended) SetSuspended(open.target, false);
    state_.Reply(call, why);
    return true;
  });
}

void Suspensions::AbandonAll(const absl::Status& why) {
  for (const OpenCall& open : std::exchange(open_, {})) state_.Reply(open.call, why);
}

}  // namespace mb::core
