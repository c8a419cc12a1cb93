#include "daemon/core/inspector.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "daemon/core/access.h"
#include "daemon/core/domain_rules.h"
#include "daemon/core/wording.h"

namespace mb::core {
namespace {

std::optional<Bytes> PeakOf(const Account& account) {
  return account.burster != nullptr ? std::optional(account.peak) : std::nullopt;
}

Bytes FreeAt(const Account& account) {
  const bool frozen = account.domain != nullptr ? account.frozen : account.parent->frozen;
  return frozen ? Bytes() : RoomAt(account);
}

DomainStatus StatusOf(const World& world, const Domain& domain, const Share& share) {
  const Account& account = share.account;
  return {.info = InfoOf(world, domain),
          .min = account.min,
          .max = account.max,
          .peak = PeakOf(account),
          .held = account.held,
          .peak_held = account.peak_held,
          .cached = account.cached,
          .claim = account.claim,
          .free = FreeAt(account),
          .excess = account.held - account.max,
          .pool = share.pool.report(),
          .shared = account.shared};
}

}  // namespace

DomainInfo InfoOf(const World& world, const Domain& domain) {
  return {.name = domain.name,
          .id = domain.id,
          .generation = domain.generation,
          .job = domain.job,
          .frozen = domain.frozen,
          .settings = domain.settings,
          .retired = domain.retired,
          .admits = WhoMayJoin(world, domain),
          .has_device = HasDevice(domain)};
}

Usage UsageOf(const Stake& stake, Instant now) {
  const Account& account = stake.account;
  const Domain& domain = *stake.client->domain;
  return {.held = account.held,
          .peak = stake.peak,
          .limit = CapOf(account),
          .free = FreeAt(account),
          .pool = ShareOf(stake).pool.report(),
          .domain_used = account.parent->held - account.parent->slack,
          .domain_peak = account.parent->peak_held,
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

Inspector::Inspector(const World& world, const Domains& domains, const Clients& clients,
                     const WaitQueue& queue, const Reclaimer& reclaimer, const Casebook& casebook)
    : world_(world),
      domains_(domains),
      clients_(clients),
      queue_(queue),
      reclaimer_(reclaimer),
      casebook_(casebook) {}

DeviceStatus Inspector::Status(DeviceIndex index) const {
  const Device& device = world_.devices[index];
  const DeviceAccount& root = device.account;
  const Bytes rest = device.spec.total - root.held - root.cached;
  // A sample may be older than the latest grant, but the four parts must still add up.
  const Bytes unmanaged = std::min(device.unmanaged, rest);
  DeviceStatus status{.held = root.held,
                      .cached = root.cached,
                      .unmanaged = unmanaged,
                      .free = rest - unmanaged,
                      .capacity = root.max,
                      .quarantined = device.quarantined,
                      .unhealthy = device.unhealthy,
                      .unmanaged_by_process = device.unmanaged_by_process,
                      .shared = root.shared};
  for (const auto& [name, domain] : domains_.all()) {
    const Share& share = domain->shares[index];
    if (share.allowed || !share.account.held.zero()) {
      status.domains.push_back(StatusOf(world_, *domain, share));
      if (!device.unhealthy.empty()) status.domains.back().free = Bytes();
    }
  }
  ListClients(index, status);
  for (const Waiter* waiter : queue_.waiters(index)) {
    const Client& client = *waiter->stake->client;
    status.waiters.push_back({PeerOf(client).pid, client.domain->name, waiter->total,
                              world_.now - waiter->arrival, waiter->obstacle.reason});
  }
  return status;
}

void Inspector::ListClients(DeviceIndex device, DeviceStatus& status) const {
  for (const auto& [process_id, process] : clients_.processes()) {
    for (const auto& [id, client] : process.clients) {
      const Stake& stake = client->stakes[device];
      const bool elsewhere = std::any_of(client->stakes.begin(), client->stakes.end(),
                                         [](const Stake& other) { return other.present; });
      if (!stake.present && (elsewhere || !ShareOf(stake).allowed)) continue;
      const Peer& peer = process.peer;
      status.clients.push_back({.id = id,
                                .pid = peer.pid,
                                .uid = peer.uid,
                                .user = peer.user,
                                .command = peer.command,
                                .domain = client->domain->name,
                                .detached = client->ended || !process.connected,
                                .held = stake.account.held,
                                .reserved = stake.reserved,
                                .segments = stake.segments,
                                .peak = PeakOf(stake.account),
                                .idle = world_.now - stake.last_active});
    }
  }
}

std::string Inspector::DescribeWait(const Client& client) const {
  const auto longest = std::find_if(client.waiters.begin(), client.waiters.end(),
                                    [](const Waiter* waiter) { return Raw(waiter->order) == 0; });
  if (longest == client.waiters.end()) return "";
  return WaitLine(AsSeenBy(PeerOf(client), Investigate(world_, reclaimer_, **longest)));
}

absl::StatusOr<Explanation> Inspector::Explain(const Subject& subject,
                                               std::optional<uint32_t> uid) const {
  const auto explain = [&](const Case& about) {
    const Holder& who = about.requester;
    return Explanation{about.waiting, who.pid,       who.uid,
                       who.domain,    about.failure, Lines(about, world_.now, uid)};
  };
  const Waiter* longest = nullptr;
  for (DeviceIndex device = 0; device < world_.devices.size(); ++device) {
    for (const Waiter* waiter : queue_.waiters(device)) {
      const Client& client = *waiter->stake->client;
      const Peer& peer = PeerOf(client);
      if (uid.value_or(peer.uid) == peer.uid && Covers(subject, peer.pid, client.domain->name) &&
          (longest == nullptr || waiter->arrival < longest->arrival)) {
        longest = waiter;
      }
    }
  }
  if (longest != nullptr) {
    Case wait = Investigate(world_, reclaimer_, *longest);
    wait.waiting = true;
    return explain(wait);
  }
  for (auto entry = casebook_.cases().rbegin(); entry != casebook_.cases().rend(); ++entry) {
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
