#include "daemon/core/status/inspector.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "daemon/core/explain/diagnosis_format.h"
#include "daemon/core/model/access.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::core {

Bytes FreeAt(const Account& account) {
  const Account& domain = account.domain() != nullptr ? account : *account.parent();
  return domain.frozen() ? Bytes() : std::min(RoomAt(account), RoomWithSpilled(domain));
}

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
  return {
      .held = account.held(),
      .peak = client_device.peak,
      .limit = CapOf(account),
      .free = FreeAt(account),
      .pool = DomainStateOf(client_device).pool.report(),
      .domain_used = UsedBy(*account.parent()),
      .domain_peak = account.parent()->peak_held(),
      .job_waited =
          domain.waited + (domain.burster.waiters > 0 ? now - domain.waiting_since : Duration()),
      .job_bypass = DomainStateOf(client_device).peak_bypass,
      .job_spills = domain.spills,
      .job_spilled_for = domain.spilled_for +
                         (domain.spilled_clients > 0 ? now - domain.spilled_since : Duration())};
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

Inspector::Inspector(const CoreState& state, const Domains& domains, const WaitQueue& queue,
                     const Reclaimer& reclaimer, const RefusalHistory& refusal_history)
    : state_(state),
      domains_(domains),
      queue_(queue),
      reclaimer_(reclaimer),
      refusal_history_(refusal_history) {}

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
