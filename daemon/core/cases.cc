#include "daemon/core/cases.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_join.h"
#include "daemon/core/access.h"
#include "daemon/core/binding.h"
#include "daemon/core/domain_rules.h"

namespace mb::core {
namespace {

constexpr size_t kNamedHolders = 4;
constexpr size_t kNamedBuffers = 3;
constexpr size_t kNamedOutsiders = 3;
constexpr size_t kNamedAsks = 5;
constexpr size_t kCommandWidth = 40;

std::string Shorten(const std::string& command) {
  const size_t slash = command.rfind('/', command.find(' '));
  std::string text = slash == std::string::npos ? command : command.substr(slash + 1);
  if (text.size() <= kCommandWidth) return text;
  size_t end = kCommandWidth;
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;  // It must stay UTF-8.
  return text.substr(0, end) + "...";
}

Holder HolderFor(const Client& client, Bytes bytes) {
  const Peer& peer = PeerOf(client);
  return {peer.pid, peer.uid, Shorten(peer.command), client.domain->name, bytes};
}

AllocationDomain Identify(const Domain& domain) {
  return {domain.settings.kind, domain.id, domain.generation, std::nullopt, domain.name};
}

void CollectHolders(const Account& account, std::vector<const Stake*>& holders) {
  for (const Account* child : account.children) {
    if (child->held.zero()) continue;
    child->stake != nullptr ? holders.push_back(child->stake) : CollectHolders(*child, holders);
  }
}

void ListHolders(const Account& limit, Case& out) {
  std::vector<const Stake*> holders;
  CollectHolders(limit, holders);
  const size_t named = std::min(holders.size(), kNamedHolders);
  std::partial_sort(holders.begin(), holders.begin() + static_cast<ptrdiff_t>(named), holders.end(),
                    [](const Stake* a, const Stake* b) {
                      return std::pair(b->account.held, a->client->id) <
                             std::pair(a->account.held, b->client->id);
                    });
  out.other_holders = holders.size() - named;
  holders.resize(named);
  for (const Stake* stake : holders) {
    out.holders.push_back(HolderFor(*stake->client, stake->account.held));
  }
}

void ListBuffers(const World& world, const Device& device, const Account& limit,
                 const Peer& requester, Case& out) {
  if (limit.shared.zero()) return;
  std::vector<const SharedBuffer*> all;
  for (const auto& [id, buffer] : device.buffers) {
    if (!buffer->sealed->charged.zero() && AccountOf(*buffer).IsWithin(limit))
      all.push_back(buffer);
  }
  std::vector<const SharedBuffer*> largest(std::min(all.size(), kNamedBuffers));
  std::partial_sort_copy(all.begin(), all.end(), largest.begin(), largest.end(),
                         [](const SharedBuffer* a, const SharedBuffer* b) {
                           return std::pair(b->sealed->charged, a->key) <
                                  std::pair(a->sealed->charged, b->key);
                         });
  out.other_buffers = limit.shared;
  for (const SharedBuffer* buffer : largest) {
    const bool visible = CheckMayOpen(world, *buffer, requester).ok();
    out.buffers.push_back({visible ? buffer->name : "", buffer->domain->name,
                           buffer->sealed->charged, buffer->uses.size()});
    out.other_buffers -= buffer->sealed->charged;
  }
}

void ListAsks(const World& world, const Reclaimer& reclaimer, const Waiter& waiter, Case& out) {
  const Domain* limited = waiter.obstacle.limit->domain;
  std::vector<const AskRecord*> asks;
  for (const AskRecord& ask : reclaimer.asks(waiter.stake->device)) {
    // An ask for idle memory stands, but a callback's old answer says nothing about this request.
    if (ask.kind == PressureKind::kCallback &&
        ask.at + 2 * world.settings.timing.reclaim < waiter.arrival) {
      continue;
    }
    if (limited != nullptr && !IsInDomain(ask.domain, limited->name)) continue;
    asks.push_back(&ask);
    out.given_back += ask.given;
  }
  out.earlier_asks = asks.size() - std::min(asks.size(), kNamedAsks);
  out.asks.reserve(asks.size() - out.earlier_asks);
  for (size_t index = out.earlier_asks; index < asks.size(); ++index) {
    out.asks.push_back(*asks[index]);
  }
}

void DescribeDevice(const Device& device, Case& out) {
  const DeviceAccount& root = device.account;
  if (root.max >= root.budget && out.failure.reason != FailureReason::kDriver) return;
  out.unmanaged = device.unmanaged;
  out.contexts = root.context * root.contexts;
  const std::vector<ProcessUse>& all = device.unmanaged_by_process;
  std::copy_n(all.begin(), std::min(all.size(), kNamedOutsiders),
              std::back_inserter(out.outsiders));
}

}  // namespace

Case Investigate(const World& world, const Reclaimer& reclaimer, const Waiter& waiter) {
  const Stake& stake = *waiter.stake;
  const Device& device = world.devices[stake.device];
  const Obstacle& obstacle = waiter.obstacle;
  const Account& limit = *obstacle.limit;
  const bool permanent = obstacle.reason == FailureReason::kNeverFits;
  const bool binds = waiter.binds != nullptr;
  const Lack lack = binds ? FindLackToBind(world, *waiter.binds, stake.device)
                          : FindLack(*waiter.account, waiter.total);
  const Account& own = ShareOf(stake).account;

  Case out{.client = stake.client->id,
           .requester = HolderFor(*stake.client, waiter.total),
           .at = world.now,
           .waited = world.now - waiter.arrival,
           .safety = obstacle.safety,
           .binds = binds,
           .budget = device.spec.budget};
  FailureInfo& failure = out.failure = {
      .device = stake.device,
      .reason = obstacle.reason,
      .requested = binds ? waiter.total : Requested(waiter.request),
      .callback_attempt = waiter.request.callback_attempt,
      .trim_retry_count = waiter.request.trim_retry_count,
      .pool_usage = PoolUsage{own.held + own.cached, own.peak_taken, own.held, own.peak_held}};
  if (limit.domain != nullptr) {
    failure.source = SourceOf(limit.domain->settings.kind);
    failure.allocation_domain = Identify(*limit.domain);
    out.outer_cap = CapOf(*limit.parent);
    out.barred = !limit.domain->shares[stake.device].allowed;
    if (const Domain* pinned = out.barred ? FindPinnedToAbsentDevice(*limit.domain) : nullptr) {
      out.absent_devices = absl::StrJoin(pinned->settings.absent_devices, ",");
    }
  } else if (!permanent) {
    DescribeDevice(device, out);
  }
  if (obstacle.reason == FailureReason::kUnhealthy) out.detail = device.unhealthy;
  if (obstacle.reason == FailureReason::kUnhealthy || obstacle.reason == FailureReason::kFrozen) {
    return out;
  }

  failure.limit = permanent && limit.domain == nullptr ? device.spec.budget : limit.max;
  if (permanent) {
    failure.shortfall = obstacle.shortfall;
    out.guaranteed = obstacle.shortfall + *failure.limit - waiter.total;
    return out;
  }
  if (lack.limit == &limit) failure.shortfall = lack.shortfall;
  if (obstacle.reason == FailureReason::kDriver) out.detail = waiter.driver_refusal->message;
  out.guaranteed = limit.inner - limit.held;
  if (const Waiter* blocker = obstacle.blocker) {
    out.blocker = HolderFor(*blocker->stake->client, blocker->total);
  }
  ListHolders(limit, out);
  ListBuffers(world, device, limit, PeerOf(*stake.client), out);
  ListAsks(world, reclaimer, waiter, out);
  return out;
}

Case AsSeenBy(const Peer& requester, Case about) {
  if (requester.bound.empty()) return about;
  const auto hide = [&](auto& entry) {
    if (!IsInDomain(entry.domain, requester.bound)) entry.domain.clear();
  };
  std::for_each(about.holders.begin(), about.holders.end(), hide);
  std::for_each(about.buffers.begin(), about.buffers.end(), hide);
  if (about.blocker) hide(*about.blocker);
  about.outsiders.clear();
  return about;
}

Case ReportedCase(const World& world, const Client& client, FailureInfo failure) {
  const std::optional<uint64_t> member =
      failure.allocation_domain ? failure.allocation_domain->member_id : std::nullopt;
  failure.source = SourceOf(client.domain->settings.kind);
  failure.reason = FailureReason::kMemberLimit;
  failure.callback_attempt = std::max(failure.callback_attempt, 1U);
  failure.allocation_domain = Identify(*client.domain);
  failure.allocation_domain->member_id = member;
  return {.client = client.id,
          .requester = HolderFor(client, failure.requested),
          .failure = failure,
          .at = world.now};
}

void Casebook::File(Case refusal) {
  const ClientId client = refusal.client;
  if (const auto earlier = latest_.find(client); earlier != latest_.end()) {
    cases_.erase(earlier->second);
  } else if (cases_.size() == kKept) {
    latest_.erase(cases_.begin()->second.client);
    cases_.erase(cases_.begin());
  }
  latest_[client] = ++filed_;
  cases_.emplace(filed_, std::move(refusal));
}

}  // namespace mb::core
