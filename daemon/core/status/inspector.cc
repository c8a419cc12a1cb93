#include "daemon/core/status/inspector.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "daemon/core/explain/diagnosis_format.h"
#include "daemon/core/model/access.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::core {
namespace {

std::optional<Bytes> PeakOf(const Account& account) {
  return account.burster() != nullptr ? std::optional(account.declared_peak()) : std::nullopt;
}

Bytes FreeAt(const Account& account) {
  const bool frozen = account.domain() != nullptr ? account.frozen() : account.parent()->frozen();
  return frozen ? Bytes() : RoomAt(account);
}

DomainStatus StatusOf(const CoreState& state, const Domain& domain,
                      const DomainDeviceState& domain_device) {
  const Account& account = domain_device.account;
  return {.info = InfoOf(state, domain),
          .min = account.min(),
          .max = account.max(),
          .peak = PeakOf(account),
          .held = account.held(),
          .peak_held = account.peak_held(),
          .cached = account.cached(),
          .claim = account.claim(),
          .free = FreeAt(account),
          .excess = account.held() - account.max(),
          .pool = domain_device.pool.report(),
          .shared = account.shared()};
}

}  // namespace

DomainInfo InfoOf(const CoreState& state, const Domain& domain) {
  return {.name = domain.name,
          .id = domain.id,
          .generation = domain.generation,
          .job = domain.job,
          .frozen = domain.frozen,
          .settings = domain.settings,
          .retired = domain.retired,
          .admits = WhoMayJoin(state, domain),
          .has_device = HasDevice(domain)};
}

Usage UsageOf(const ClientDeviceState& client_device, Instant now) {
  const Account& account = client_device.account;
  const Domain& domain = *client_device.client->domain;
  return {.held = account.held(),
          .peak = client_device.peak,
          .limit = CapOf(account),
          .free = FreeAt(account),
          .pool = DomainStateOf(client_device).pool.report(),
          .domain_used = account.parent()->held() - account.parent()->slack(),
          .domain_peak = account.parent()->peak_held(),
          .job_waited = domain.waited +
                        (domain.burster.waiters > 0 ? now - domain.waiting_since : Duration())};
}

bool Covers(const Subject& subject, uint32_t pid, const std::string& domain) {
  if (const auto* wanted = std::get_if<uint32_t>(&subject)) return *wanted == pid;
  if (const auto* wanted = std::get_if<std::string>(&subject)) return IsInDomain(domain, *wanted);
  return true;
}

std::string Describe(const Subject& subject) {
  if (const auto* pid = std::get_if<uint32_t>(&subject)) return absl::StrFormat("pid %d", *pid);
  if (const auto* name = std::get_if<std::string>(&subject)) return "domain " + Quote(*name);
  return "anyone";
}

Inspector::Inspector(const CoreState& state, const Domains& domains, const Clients& clients,
                     const WaitQueue& queue, const Reclaimer& reclaimer,
                     const RefusalHistory& refusal_history)
    : state_(state),
      domains_(domains),
      clients_(clients),
      queue_(queue),
      reclaimer_(reclaimer),
      refusal_history_(refusal_history) {}

DeviceStatus Inspector::Status(DeviceIndex index) const {
  const Device& device = state_.devices[index];
  const DeviceAccount& root = device.account;
  const Bytes rest = device.spec.total - root.held() - root.cached();
  // A sample may be older than the latest grant, but the four parts must still add up.
  const Bytes unmanaged = std::min(device.unmanaged, rest);
  DeviceStatus status{.held = root.held(),
                      .cached = root.cached(),
                      .unmanaged = unmanaged,
                      .free = rest - unmanaged,
                      .capacity = root.max(),
                      .quarantined = device.quarantined,
                      .unhealthy = device.unhealthy,
                      .unmanaged_by_process = device.unmanaged_by_process,
                      .shared = root.shared()};
  for (const auto& [name, domain] : domains_.all()) {
    const DomainDeviceState& domain_device = domain->per_device[index];
    if (domain_device.allowed || !domain_device.account.held().zero()) {
      status.domains.push_back(StatusOf(state_, *domain, domain_device));
      if (!device.unhealthy.empty()) status.domains.back().free = Bytes();
    }
  }
  ListClients(index, status);
  for (const Waiter* waiter : queue_.waiters(index)) {
    const Client& client = *waiter->client_device->client;
    status.waiters.push_back({PeerOf(client).pid, client.domain->name, waiter->total,
                              state_.now - waiter->arrival, waiter->obstacle.reason});
  }
  return status;
}

void Inspector::ListClients(DeviceIndex device, DeviceStatus& status) const {
  for (const auto& [process_id, process] : clients_.processes()) {
    for (const auto& [id, client] : process.clients) {
      const ClientDeviceState& client_device = client->per_device[device];
      const bool elsewhere =
          std::any_of(client->per_device.begin(), client->per_device.end(),
                      [](const ClientDeviceState& other) { return other.present; });
      if (!client_device.present && (elsewhere || !DomainStateOf(client_device).allowed)) continue;
      const Peer& peer = process.peer;
      status.clients.push_back({.id = id,
                                .pid = peer.pid,
                                .uid = peer.uid,
                                .user = peer.user,
                                .command = peer.command,
                                .domain = client->domain->name,
                                .detached = client->ended || !process.connected,
                                .held = client_device.account.held(),
                                .reserved = client_device.reserved,
                                .segments = client_device.segments,
                                .peak = PeakOf(client_device.account),
                                .idle = state_.now - client_device.last_active});
    }
  }
}

std::string Inspector::DescribeWait(const Client& client) const {
  const auto longest = std::find_if(client.waiters.begin(), client.waiters.end(),
                                    [](const Waiter* waiter) { return Raw(waiter->order) == 0; });
  if (longest == client.waiters.end()) return "";
  return FormatWait(AsSeenBy(PeerOf(client), Diagnose(state_, reclaimer_, **longest)));
}

absl::StatusOr<Explanation> Inspector::Explain(const Subject& subject,
                                               std::optional<uint32_t> uid) const {
  const auto explain = [&](const Diagnosis& diagnosis) {
    const Holder& who = diagnosis.requester;
    return Explanation{diagnosis.waiting, who.pid,
                       who.uid,           who.domain,
                       diagnosis.failure, FormatExplanation(diagnosis, state_.now, uid)};
  };
  const Waiter* longest = nullptr;
  for (DeviceIndex device = 0; device < state_.devices.size(); ++device) {
    for (const Waiter* waiter : queue_.waiters(device)) {
      const Client& client = *waiter->client_device->client;
      const Peer& peer = PeerOf(client);
      if (uid.value_or(peer.uid) == peer.uid && Covers(subject, peer.pid, client.domain->name) &&
          (longest == nullptr || waiter->arrival < longest->arrival)) {
        longest = waiter;
      }
    }
  }
  if (longest != nullptr) {
    Diagnosis wait = Diagnose(state_, reclaimer_, *longest);
    wait.waiting = true;
    return explain(wait);
  }
  for (auto entry = refusal_history_.refusals().rbegin();
       entry != refusal_history_.refusals().rend(); ++entry) {
    const Holder& who = entry->second.requester;
    if (uid.value_or(who.uid) == who.uid && Covers(subject, who.pid, who.domain)) {
      return explain(entry->second);
    }
  }
  if (const auto* name = std::get_if<std::string>(&subject)) {
    if (const auto domain = domains_.Find(*name); !domain.ok()) return domain.status();
  }
  return absl::NotFoundError(
      absl::StrFormat("the daemon knows of no wait or refusal for %s", Describe(subject)));
}

}  // namespace mb::core
