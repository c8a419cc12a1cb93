#include "daemon/core/wording.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"

namespace mb::core {
namespace {

using absl::StrFormat;

std::string DomainOf(const Case& c) {
  return c.failure.allocation_domain ? c.failure.allocation_domain->name : "";
}

std::string LimitName(const Case& c) {
  const std::string limit = FormatBytes(c.failure.limit.value_or(Bytes()));
  if (c.failure.allocation_domain) return StrFormat("the %s max of '%s'", limit, DomainOf(c));
  return StrFormat("the %s %s of device %d", limit,
                   c.failure.limit == c.budget ? "budget" : "capacity", c.failure.device);
}

std::string Who(const Holder& holder, bool with_command) {
  if (holder.domain.empty()) return "a client of another domain";
  const bool named = with_command && !holder.command.empty();
  return StrFormat("pid %d%s in '%s'", holder.pid, named ? " (" + holder.command + ")" : "",
                   holder.domain);
}

std::string Cause(const Case& c) {
  const FailureInfo& failure = c.failure;
  const std::string shortfall = FormatBytes(failure.shortfall.value_or(Bytes()));
  switch (failure.reason) {
    case FailureReason::kNeverFits:
      if (!c.absent_devices.empty()) {
        return StrFormat("'%s' may not use device %d, and its own device %s is absent", DomainOf(c),
                         failure.device, Quote(c.absent_devices));
      }
      if (c.barred) return StrFormat("'%s' may not use device %d", DomainOf(c), failure.device);
      return StrFormat("it can never fit in %s%s", LimitName(c),
                       c.guaranteed.zero() ? ""
                                           : StrFormat(", of which %s is guaranteed to others",
                                                       FormatBytes(c.guaranteed)));
    case FailureReason::kNoRoom:
      return StrFormat("%s is short by %s", LimitName(c), shortfall);
    case FailureReason::kDeadlock:
      return StrFormat("deadlock: %s is short by %s, and those who could give it are waiting too",
                       LimitName(c), shortfall);
    case FailureReason::kQueued:
      if (!c.blocker) {
        return StrFormat("it fits, but would leave too little of %s for the declared peaks",
                         LimitName(c));
      }
      return StrFormat("the room in %s is kept for %s, which waits for %s", LimitName(c),
                       Who(*c.blocker, false), FormatBytes(c.blocker->bytes));
    case FailureReason::kFrozen:
      return StrFormat("'%s' is frozen", DomainOf(c));
    case FailureReason::kDriver:
      return StrFormat("device %d is out of memory although the ledger has room (%s)",
                       failure.device, c.detail);
    case FailureReason::kUnhealthy:
      return StrFormat("device %d is unhealthy: %s", failure.device, c.detail);
    case FailureReason::kMemberLimit:
      break;
  }
  const AllocationDomain& owner = *failure.allocation_domain;
  return StrFormat("the %s max of its own %s %d is short by %s",
                   FormatBytes(failure.limit.value_or(Bytes())),
                   owner.kind == DomainKind::kCache ? "scope" : "member",
                   owner.member_id.value_or(0), shortfall);
}

// Each use of the limit, as "4 GiB by pid 7 in 'a'".
template <typename ShowsCommand>
std::vector<std::string> Uses(const Case& c, ShowsCommand shows_command) {
  std::vector<std::string> uses;
  for (const Holder& holder : c.holders) {
    uses.push_back(
        StrFormat("%s by %s", FormatBytes(holder.bytes), Who(holder, shows_command(holder))));
  }
  if (c.other_holders > 0) uses.push_back(StrFormat("less by each of %d more", c.other_holders));
  for (const HeldBuffer& buffer : c.buffers) {
    uses.push_back(StrFormat(
        "%s by %s in %s (%s)", FormatBytes(buffer.bytes),
        buffer.name.empty() ? "a shared buffer" : "the shared buffer " + Quote(buffer.name),
        buffer.domain.empty() ? "another domain" : Quote(buffer.domain),
        buffer.uses > 0 ? "open" : "kept"));
  }
  if (!c.other_buffers.zero()) {
    uses.push_back(FormatBytes(c.other_buffers) + " by other shared buffers");
  }
  if (!c.guaranteed.zero() && c.failure.reason != FailureReason::kNeverFits) {
    uses.push_back(FormatBytes(c.guaranteed) + " by unused guarantees");
  }
  if (!c.contexts.zero()) {
    uses.push_back(FormatBytes(c.contexts) + " for the contexts of guaranteed domains");
  }
  if (!c.unmanaged.zero()) {
    const std::string who = absl::StrJoin(c.outsiders, ", ", [](std::string* out, ProcessUse use) {
      absl::StrAppendFormat(out, "pid %d has %s", use.pid, FormatBytes(use.bytes));
    });
    uses.push_back(StrFormat("%s outside the broker%s", FormatBytes(c.unmanaged),
                             who.empty() ? "" : " (" + who + ")"));
  }
  return uses;
}

// A size that `domain set` reads, no smaller than `size`.
std::string AsArgument(Bytes size) {
  const Bytes unit = RoundDown(size, GiB(1)) == size ? GiB(1) : MiB(1);
  return StrFormat("%d%s", RoundUp(size, unit).count() / unit.count(),
                   unit == GiB(1) ? "GiB" : "MiB");
}

std::string Remedy(const Case& c) {
  const FailureInfo& failure = c.failure;
  const Bytes enough = failure.limit.value_or(Bytes()) + failure.shortfall.value_or(Bytes());
  std::string more_room = c.unmanaged.zero() ? "a smaller request" : "less use outside the broker";
  if (failure.allocation_domain && enough <= c.budget) {
    more_room = StrFormat("`membroker domain set %s --max %s`", DomainOf(c), AsArgument(enough));
    if (enough > c.outer_cap) more_room += " and as much for the domains over it";
  }
  const auto is_idle = [](const HeldBuffer& buffer) { return buffer.uses == 0; };
  if (std::any_of(c.buffers.begin(), c.buffers.end(), is_idle)) {
    more_room += ", or `membroker buffer rm`";
  }
  const char* waiting = c.waiting ? "a holder freeing some" : "a longer wait";
  switch (failure.reason) {
    case FailureReason::kNeverFits:
      if (!c.absent_devices.empty())
        return "another domain, or a restart of the daemon once that device is there";
      if (c.barred)
        return StrFormat("another device, or `membroker domain set %s --devices all`", DomainOf(c));
      if (failure.allocation_domain && enough <= c.budget)
        return "a smaller request, or " + more_room;
      return c.guaranteed.zero() ? "a smaller request" : "a smaller request, or smaller guarantees";
    case FailureReason::kNoRoom:
    case FailureReason::kDriver:
      return StrFormat("%s, or %s", waiting, more_room);
    case FailureReason::kDeadlock:
      return "freeing memory before asking again, or declaring a peak so that bursts take turns";
    case FailureReason::kQueued:
      if (c.safety) return "nothing is needed: it goes on when a burst ends or stalls";
      return StrFormat("%s, a higher priority, or a guarantee (min)", waiting);
    case FailureReason::kFrozen:
      return StrFormat("`membroker domain thaw %s`", DomainOf(c));
    case FailureReason::kUnhealthy:
      return "another device, or mending this one (see `nvidia-smi` and `dmesg`); quarantined "
             "memory takes restarting the daemon";
    case FailureReason::kMemberLimit:
      break;
  }
  return "freeing some of its blocks, or a larger max in the program";
}

std::string AskLine(const AskRecord& ask) {
  std::string outcome = ask.answered ? "had none" : "did not answer";
  if (!ask.given.zero()) outcome = "gave " + FormatBytes(ask.given);
  return StrFormat("  pid %d in '%s' for %s %s: it %s", ask.pid, ask.domain, FormatBytes(ask.asked),
                   ask.kind == PressureKind::kIdle ? "of idle memory" : "by its pressure callback",
                   outcome);
}

std::string Request(const Case& c) {
  std::string asked = FormatBytes(c.failure.requested);
  const std::string charged = FormatBytes(c.requester.bytes);
  if (c.binds) return "a min of " + charged;
  if (asked == charged) return asked;
  // A heap's free bytes may serve a part of its block.
  const bool part = c.requester.bytes < c.failure.requested;
  return StrFormat("%s (%s %s)", asked, charged, part ? "of it new" : "in whole segments");
}

std::string Taken(const Case& c) {
  const auto uses = Uses(c, [](const Holder&) { return false; });
  return uses.empty() ? "" : "; taken: " + absl::StrJoin(uses, ", ");
}

}  // namespace

std::string WaitLine(const Case& wait) {
  return StrFormat("%s on device %d: %s%s", Request(wait), wait.failure.device, Cause(wait),
                   Taken(wait));
}

std::string OneLine(const Case& refusal) {
  std::string line = StrFormat("%s for '%s' on device %d was refused: %s", Request(refusal),
                               refusal.requester.domain, refusal.failure.device, Cause(refusal));
  line += Taken(refusal);
  if (!refusal.asks.empty()) {
    line += "; asking clients to give back brought " + FormatBytes(refusal.given_back);
  }
  return line + "; what would help: " + Remedy(refusal);
}

std::vector<std::string> Lines(const Case& about, Instant now, std::optional<uint32_t> viewer) {
  const auto shows_command = [&](const Holder& holder) { return !viewer || viewer == holder.uid; };
  const std::string who = Who(about.requester, shows_command(about.requester));
  const std::string what = StrFormat("%s on device %d", Request(about), about.failure.device);
  const std::string waited = FormatDuration(about.waited);
  const bool at_once = about.waited < std::chrono::milliseconds(1);
  std::vector<std::string> lines = {
      about.waiting
          ? StrFormat("%s has waited %s for %s.", who, waited, what)
          : StrFormat("%s was refused %s, %s ago%s.", who, what, FormatDuration(now - about.at),
                      at_once ? "" : ", after waiting " + waited),
      "Why: " + Cause(about) + "."};

  const std::vector<std::string> uses = Uses(about, shows_command);
  if (!uses.empty()) lines.emplace_back(about.waiting ? "Taken now:" : "Taken at that moment:");
  for (const std::string& use : uses) lines.push_back("  " + use);

  if (about.earlier_asks > 0) {
    lines.push_back(StrFormat("Asked to give back (the last %d of %d):", about.asks.size(),
                              about.asks.size() + about.earlier_asks));
  } else if (!about.asks.empty()) {
    lines.emplace_back("Asked to give back:");
  } else if (!about.holders.empty() && about.failure.reason != FailureReason::kQueued) {
    lines.emplace_back(
        "Nobody was asked to give back: no holder could spare anything that would help.");
  }
  for (const AskRecord& ask : about.asks) lines.push_back(AskLine(ask));
  lines.push_back(
      StrFormat("What would %s: %s.", about.waiting ? "help" : "have helped", Remedy(about)));
  return lines;
}

}  // namespace mb::core
