#include "client/cli/base/holder_rows.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/base/status_util.h"
#include "common/base/command_summary.h"
#include "common/base/job_name.h"

namespace mb::cli {
namespace {

using ClientList = std::vector<const v1::ClientStatus*>;

bool HasMemory(const v1::ClientStatus& client) {
  return client.held_bytes() != 0 || client.spilled_bytes() != 0 || client.lent_bytes() != 0;
}

std::string LimitsOf(const v1::DomainStatus& job) {
  std::vector<std::string> limits;
  if (job.min_bytes() != 0) limits.push_back("min " + BriefSize(job.min_bytes()));
  if (job.has_peak_bytes()) limits.push_back("peak " + BriefSize(job.peak_bytes()));
  if (job.has_max_bytes()) limits.push_back("max " + BriefSize(job.max_bytes()));
  if (job.priority() != 0) limits.push_back(absl::StrCat("priority ", job.priority()));
  // A domain's limits apply too. Those that a job is in by default go without saying.
  const std::string parent = job.name().substr(0, job.name().rfind('/'));
  if (IsNamedAsJob(parent)) {
    limits.push_back("in " + ShortJobName(parent));
  } else if (parent != "default" && !parent.starts_with("users/")) {
    limits.push_back("in " + parent);
  }
  return absl::StrJoin(limits, ", ");
}

// The process of `membroker run` stands for its command.
std::string CommandOf(const v1::ClientStatus& client) {
  constexpr std::string_view kDashes = " -- ";
  const std::string& command = client.command();
  const size_t dashes = command.find(kDashes);
  const bool is_run = client.made_job() && command.find(" run ") < dashes;
  return is_run && dashes != std::string::npos ? command.substr(dashes + kDashes.size()) : command;
}

// Makes the rows of one device.
class RowMaker {
 public:
  RowMaker(const v1::GetStatusResponse& status, const v1::DeviceStatus& device) : names_(status) {
    for (const v1::DeviceStatus& any : status.devices()) {
      for (const v1::ClientStatus& client : any.clients()) {
        if (HasMemory(client)) with_memory_.insert(client.domain());
        if (client.made_job()) makers_.insert(client.pid());
      }
    }
    for (const v1::UnmanagedUse& use : device.unmanaged()) unmanaged_[use.pid()] = use.bytes();
    for (const v1::WaiterStatus& waiter : device.waiters()) {
      waiting_.insert(waiter.pid());
      if (waiter.holder_domain().empty()) continue;
      awaited_.try_emplace({waiter.holder_domain(), waiter.holder_pid()}, waiter.user());
    }
  }

  // A process makes its job through another client, for which the job's row stands.
  bool OnlyMadeAJob(const v1::ClientStatus& client) const {
    return !HasMemory(client) && makers_.contains(client.pid());
  }

  HolderRow ForClient(const v1::ClientStatus& client) const {
    HolderRow row = ForProcess(client);
    row.name = client.domain();
    AddWaiter(client.domain(), client.pid(), row);
    return row;
  }

  // One row, and then one for each process if several take part on this device. None if the job is
  // only at work on other devices.
  std::vector<HolderRow> ForJob(const v1::DomainStatus& job, const ClientList& clients) const {
    std::vector<HolderRow> rows;
    for (const v1::ClientStatus* client : clients) {
      if (HasMemory(*client) || waiting_.contains(client->pid())) {
        rows.push_back(ForProcess(*client));
      }
    }
    // A scheduler's job is made by a holder, whose command says nothing about it.
    const auto maker = std::ranges::find_if(clients, [&](const auto* client) {
      return IsNamedAsAllottedJob(job.name()) ? HasMemory(*client) : client->made_job();
    });
    const v1::ClientStatus& first = maker != clients.end() ? **maker : *clients.front();
    if (rows.empty()) {
      const bool takes_room = job.claim_bytes() != 0 || job.unmanaged_bytes() != 0;
      if (!takes_room && with_memory_.contains(job.name())) return {};
      rows.push_back(ForProcess(first));
    } else if (rows.size() > 1) {
      rows.insert(rows.begin(), Sum(first, rows));
    }
    HolderRow& top = rows.front();
    top.name = names_.Of(job.name());
    top.unmanaged = job.unmanaged_bytes();
    top.limits = LimitsOf(job);
    if (job.frozen()) AddState("frozen", top);
    if (job.excess_bytes() != 0) AddState(BriefSize(job.excess_bytes()) + " over its max", top);
    AddWaiter(job.name(), 0, top);
    return rows;
  }

 private:
  static void AddState(const std::string& state, HolderRow& row) {
    absl::StrAppend(&row.state, row.state.empty() ? "" : ", ", state);
  }

  HolderRow ForProcess(const v1::ClientStatus& client) const {
    const auto unmanaged = unmanaged_.find(client.pid());
    HolderRow row{.user = client.user(),
                  .pid = client.pid(),
                  .used = client.held_bytes() - client.unused_bytes(),
                  .unused = client.unused_bytes(),
                  .spilled = client.spilled_bytes(),
                  .lent = client.lent_bytes(),
                  .unmanaged = unmanaged == unmanaged_.end() ? 0 : unmanaged->second,
                  .idle_ms = client.idle_ms(),
                  .command = CommandOf(client)};
    if (client.detached()) AddState("detached", row);
    if (client.suspended()) AddState("suspended", row);
    return row;
  }

  HolderRow Sum(const v1::ClientStatus& maker, const std::vector<HolderRow>& processes) const {
    HolderRow sum = ForProcess(maker);
    sum.used = sum.unused = sum.spilled = sum.lent = 0;
    for (const HolderRow& process : processes) {
      sum.used += process.used;
      sum.unused += process.unused;
      sum.spilled += process.spilled;
      sum.lent += process.lent;
      sum.idle_ms = std::min(sum.idle_ms, process.idle_ms);
    }
    return sum;
  }

  void AddWaiter(const std::string& domain, uint32_t pid, HolderRow& row) const {
    const auto found = awaited_.find({domain, pid});
    if (found != awaited_.end()) AddState(found->second + " waits for it", row);
  }

  JobNames names_;
  std::set<std::string> with_memory_;  // The domains whose own clients have some on any device.
  std::map<uint32_t, uint64_t> unmanaged_;
  std::set<uint32_t> waiting_;
  std::set<uint32_t> makers_;  // The pids of the processes that have made jobs.
  // The user of the first waiter, by the domain and the pid of the holder that it waits for.
  std::map<std::pair<std::string, uint32_t>, std::string> awaited_;
};

}  // namespace

std::vector<HolderRow> ListHolders(const v1::GetStatusResponse& status,
                                   const v1::DeviceStatus& device) {
  const RowMaker maker(status, device);
  std::map<std::string, std::pair<const v1::DomainStatus*, ClientList>> jobs;
  for (const v1::DomainStatus& domain : device.domains()) {
    if (domain.job()) jobs[domain.name()].first = &domain;
  }
  std::vector<std::vector<HolderRow>> groups;
  for (const v1::ClientStatus& client : device.clients()) {
    if (const auto job = jobs.find(client.domain()); job != jobs.end()) {
      job->second.second.push_back(&client);
    } else if (!maker.OnlyMadeAJob(client)) {
      groups.push_back({maker.ForClient(client)});
    }
  }
  for (const auto& [name, job] : jobs) {
    if (job.second.empty()) continue;
    groups.push_back(maker.ForJob(*job.first, job.second));
    if (groups.back().empty()) groups.pop_back();
  }
  const auto weight = [](const std::vector<HolderRow>& group) {
    return std::pair(group.front().used + group.front().unused, group.front().spilled);
  };
  std::stable_sort(groups.begin(), groups.end(),
                   [&](const auto& a, const auto& b) { return weight(a) > weight(b); });
  std::vector<HolderRow> rows;
  for (const std::vector<HolderRow>& group : groups) {
    rows.insert(rows.end(), group.begin(), group.end());
  }
  return rows;
}

std::string StateAndCommand(const HolderRow& row, size_t width) {
  constexpr size_t kLeastUseful = 8;
  if (row.state.empty()) return row.command.empty() ? "-" : ShortenCommand(row.command, width);
  std::string state = "(" + row.state + ")";
  if (row.command.empty() || width < state.size() + 1 + kLeastUseful) return state;
  return state + " " + ShortenCommand(row.command, width - state.size() - 1);
}

JobNames::JobNames(const v1::GetStatusResponse& status) {
  std::map<std::string, std::set<std::string>> meanings;
  for (const v1::DeviceStatus& device : status.devices()) {
    for (const v1::DomainStatus& domain : device.domains()) {
      const std::string& name = domain.name();
      meanings[domain.job() ? ShortJobName(name) : name].insert(name);
      if (domain.job()) names_[name] = ShortJobName(name);
    }
  }
  for (auto& [full, name] : names_) {
    if (meanings[name].size() > 1) name = full.substr(full.rfind('/') + 1);
  }
}

std::string JobNames::Of(const std::string& domain) const {
  const auto found = names_.find(domain);
  return found == names_.end() ? domain : found->second;
}

}  // namespace mb::cli
