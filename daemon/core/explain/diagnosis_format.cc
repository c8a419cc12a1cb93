#include "daemon/core/explain/diagnosis_format.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/job_name.h"
#include "common/base/text.h"

namespace mb::core {
namespace {

using absl::StrFormat;

std::string DomainOf(const Diagnosis& diagnosis) {
  return diagnosis.failure.allocation_domain ? diagnosis.failure.allocation_domain->name : "";
}

std::string LimitName(const Diagnosis& diagnosis) {
  const std::string limit = FormatBytes(diagnosis.failure.limit.value_or(Bytes()));
  if (diagnosis.failure.allocation_domain)
    return StrFormat("the %s max of '%s'", limit, DomainOf(diagnosis));
  return StrFormat("the %s %s of device %d", limit,
                   diagnosis.failure.limit == diagnosis.budget ? "budget" : "capacity",
                   diagnosis.failure.device);
}

std::string NameHolder(const Holder& holder, bool with_command) {
  if (holder.domain.empty()) return "a client of another domain";
  const bool named = with_command && !holder.command.empty();
  return StrFormat("pid %d%s in '%s'", holder.pid, named ? " (" + holder.command + ")" : "",
                   holder.domain);
}

// Whether the requester, with the rest of its job, is the only holder under the limit.
bool HoldsAlone(const Diagnosis& diagnosis) {
  const Holder& requester = diagnosis.requester;
  const auto is_own = [&](const Holder& holder) {
    return holder.domain == requester.domain &&
           (holder.pid == requester.pid || IsNamedAsJob(holder.domain));
  };
  return diagnosis.other_holders == 0 &&
         std::all_of(diagnosis.holders.begin(), diagnosis.holders.end(), is_own);
}

std::string SpillClause(const Diagnosis& diagnosis) {
  if (diagnosis.prospect == SpillProspect::kServed) return ", which is being spilled to the host";
  if (diagnosis.prospect != SpillProspect::kHostFull) return "";
  return StrFormat(", and the host has no room to spill that (%s of its %s budget is taken)",
                   FormatBytes(diagnosis.host_used), FormatBytes(diagnosis.host_budget));
}

std::string Cause(const Diagnosis& diagnosis) {
  const FailureInfo& failure = diagnosis.failure;
  const std::string shortfall = FormatBytes(failure.shortfall.value_or(Bytes()));
  switch (failure.reason) {
    case FailureReason::kNeverFits:
      if (!diagnosis.absent_devices.empty()) {
        return StrFormat("'%s' may not use device %d, and its own device %s is absent",
                         DomainOf(diagnosis), failure.device, Quote(diagnosis.absent_devices));
      }
      if (diagnosis.barred)
        return StrFormat("'%s' may not use device %d", DomainOf(diagnosis), failure.device);
      return StrFormat("it can never fit in %s%s", LimitName(diagnosis),
                       diagnosis.guaranteed.zero()
                           ? ""
                           : StrFormat(", of which %s is guaranteed to others",
                                       FormatBytes(diagnosis.guaranteed)));
    case FailureReason::kNoRoom:
      return StrFormat("%s is short by %s%s", LimitName(diagnosis), shortfall,
                       SpillClause(diagnosis));
    case FailureReason::kDeadlock:
      if (HoldsAlone(diagnosis)) {
        const Bytes outside = diagnosis.outside.bytes;
        return StrFormat("%s is short by %s, %s", LimitName(diagnosis), shortfall,
                         outside.zero() || outside < failure.shortfall.value_or(Bytes())
                             ? "and nobody else has memory to give back"
                             : "because " + FormatBytes(outside) + " is used outside the broker");
      }
      return StrFormat("deadlock: %s is short by %s%s, and those who could give it are waiting too",
                       LimitName(diagnosis), shortfall, SpillClause(diagnosis));
    case FailureReason::kQueued:
      if (!diagnosis.blocker && diagnosis.spilling) return "it is being spilled to the host";
      if (!diagnosis.blocker && diagnosis.restores) {
        return StrFormat("the room in %s is kept for a process that is half restored",
                         LimitName(diagnosis));
      }
      if (!diagnosis.blocker) {
        return StrFormat("it fits, but would leave too little of %s for the declared peaks",
                         LimitName(diagnosis));
      }
      return StrFormat("the room in %s is kept for %s, which waits for %s", LimitName(diagnosis),
                       NameHolder(*diagnosis.blocker, false),
                       FormatBytes(diagnosis.blocker->bytes));
    case FailureReason::kFrozen:
      return StrFormat("'%s' is frozen", DomainOf(diagnosis));
    case FailureReason::kSuspended:
      return StrFormat("it is suspended until `membroker resume %s`", diagnosis.suspended);
    case FailureReason::kDriver:
      return StrFormat("device %d is out of memory although the ledger has room (%s)",
                       failure.device, diagnosis.detail);
    case FailureReason::kUnhealthy:
      return StrFormat("device %d is unhealthy: %s", failure.device, diagnosis.detail);
    case FailureReason::kMemberLimit:
      break;
  }
  const AllocationDomain& owner = *failure.allocation_domain;
  return StrFormat("the %s max of its own %s %d is short by %s",
                   FormatBytes(failure.limit.value_or(Bytes())),
                   owner.kind == DomainKind::kCache ? "scope" : "member",
                   owner.member_id.value_or(0), shortfall);
}

std::string UnmanagedUse(const UnmanagedPart& part, const char* where) {
  const std::string who =
      absl::StrJoin(part.largest, ", ", [](std::string* out, const Holder& holder) {
        absl::StrAppendFormat(out, "pid %d%s has %s", holder.pid,
                              holder.domain.empty() ? "" : " in '" + holder.domain + "'",
                              FormatBytes(holder.bytes));
      });
  return StrFormat("%s %s%s", FormatBytes(part.bytes), where, who.empty() ? "" : " (" + who + ")");
}

// Each use of the limit, as "4 GiB by pid 7 in 'a'".
template <typename ShowsCommand>
std::vector<std::string> UsesOfLimit(const Diagnosis& diagnosis, ShowsCommand shows_command) {
  std::vector<std::string> uses;
  for (const Holder& holder : diagnosis.holders) {
    uses.push_back(StrFormat("%s by %s", FormatBytes(holder.bytes),
                             NameHolder(holder, shows_command(holder))));
    if (!holder.spilled.zero()) uses.back() += " (and " + FormatBytes(holder.spilled) + " spilled)";
  }
  if (diagnosis.other_holders > 0)
    uses.push_back(StrFormat("less by each of %d more", diagnosis.other_holders));
  for (const HeldBuffer& buffer : diagnosis.buffers) {
    uses.push_back(StrFormat(
        "%s by %s in %s (%s)", FormatBytes(buffer.bytes),
        buffer.name.empty() ? "a shared buffer" : "the shared buffer " + Quote(buffer.name),
        buffer.domain.empty() ? "another domain" : Quote(buffer.domain),
        buffer.uses > 0 ? "open" : "kept"));
  }
  if (!diagnosis.other_buffers.zero()) {
    uses.push_back(FormatBytes(diagnosis.other_buffers) + " by other shared buffers");
  }
  if (!diagnosis.guaranteed.zero() && diagnosis.failure.reason != FailureReason::kNeverFits) {
    uses.push_back(FormatBytes(diagnosis.guaranteed) + " by unused guarantees");
  }
  if (!diagnosis.job_spilled.zero()) {
    uses.push_back(FormatBytes(diagnosis.job_spilled) + " by what the job has spilled to the host");
  }
  if (!diagnosis.contexts.zero()) {
    uses.push_back(FormatBytes(diagnosis.contexts) + " for the contexts of guaranteed domains");
  }
  if (!diagnosis.uncharged.bytes.zero()) {
    uses.push_back(
        UnmanagedUse(diagnosis.uncharged, "by clients without a charge, as for contexts"));
  }
  if (!diagnosis.outside.bytes.zero()) {
    uses.push_back(UnmanagedUse(diagnosis.outside, "outside the broker"));
  }
  return uses;
}

// A size that `domain set` reads, no smaller than `size`.
std::string AsArgument(Bytes size) {
  const Bytes unit = RoundDown(size, GiB(1)) == size ? GiB(1) : MiB(1);
  return StrFormat("%d%s", RoundUp(size, unit).count() / unit.count(),
                   unit == GiB(1) ? "GiB" : "MiB");
}

std::string Remedy(const Diagnosis& diagnosis) {
  const FailureInfo& failure = diagnosis.failure;
  const Bytes enough = failure.limit.value_or(Bytes()) + failure.shortfall.value_or(Bytes());
  std::string more_room =
      diagnosis.outside.bytes.zero() ? "a smaller request" : "less use outside the broker";
  if (failure.allocation_domain && enough <= diagnosis.budget) {
    const std::string domain = DomainOf(diagnosis);
    more_room = IsNamedAsJob(domain)
                    ? StrFormat("a larger max for the job, as with `membroker run --max %s`",
                                AsArgument(enough))
                    : StrFormat("`membroker domain set %s --max %s`", domain, AsArgument(enough));
    if (enough > diagnosis.outer_cap) more_room += " and as much for the domains over it";
  }
  const auto is_idle = [](const HeldBuffer& buffer) { return buffer.uses == 0; };
  if (std::any_of(diagnosis.buffers.begin(), diagnosis.buffers.end(), is_idle)) {
    more_room += ", or `membroker buffer rm`";
  }
  if (diagnosis.prospect == SpillProspect::kHostFull)
    more_room += ", or a larger host_budget in [spill]";
  const char* waiting = diagnosis.waiting ? "a holder freeing some" : "a longer wait";
  switch (failure.reason) {
    case FailureReason::kNeverFits:
      if (!diagnosis.absent_devices.empty())
        return "another domain, or a restart of the daemon once that device is there";
      if (diagnosis.barred)
        return StrFormat("another device, or `membroker domain set %s --devices all`",
                         DomainOf(diagnosis));
      if (failure.allocation_domain && enough <= diagnosis.budget)
        return "a smaller request, or " + more_room;
      return diagnosis.guaranteed.zero() ? "a smaller request"
                                         : "a smaller request, or smaller guarantees";
    case FailureReason::kNoRoom:
    case FailureReason::kDriver:
      return StrFormat("%s, or %s", waiting, more_room);
    case FailureReason::kDeadlock:
      if (HoldsAlone(diagnosis)) return "freeing memory before asking again, or " + more_room;
      return "freeing memory before asking again, or declaring a peak so that bursts take turns";
    case FailureReason::kQueued:
      if (diagnosis.held_for_peaks)
        return "nothing is needed: it goes on when a burst ends or stalls";
      return StrFormat("%s, a higher priority, or a guarantee (min)", waiting);
    case FailureReason::kFrozen:
      return StrFormat("`membroker domain thaw %s`", DomainOf(diagnosis));
    case FailureReason::kSuspended:
      return StrFormat("`membroker resume %s`", diagnosis.suspended);
    case FailureReason::kUnhealthy:
      return "another device, or mending this one (see `nvidia-smi` and `dmesg`); quarantined "
             "memory takes restarting the daemon";
    case FailureReason::kMemberLimit:
      break;
  }
  return "freeing some of its blocks, or a larger max in the program";
}

const char* KindText(PressureKind kind) {
  switch (kind) {
    case PressureKind::kIdle:
      return "of idle memory";
    case PressureKind::kCallback:
      return "by its pressure callback";
  }
  return "";
}

std::string AskLine(const AskRecord& ask) {
  std::string outcome = ask.answered ? "had none" : "did not answer";
  if (!ask.given.zero()) outcome = "gave " + FormatBytes(ask.given);
  return StrFormat("  pid %d in '%s' for %s %s: it %s", ask.pid, ask.domain, FormatBytes(ask.asked),
                   KindText(ask.kind), outcome);
}

std::string RequestText(const Diagnosis& diagnosis) {
  std::string asked = FormatBytes(diagnosis.failure.requested);
  const std::string charged = FormatBytes(diagnosis.requester.bytes);
  if (diagnosis.binds) return "a min of " + charged;
  if (diagnosis.for_context) return "a CUDA context of about " + charged;
  if (diagnosis.restores) return "a restore of " + asked;
  if (asked == charged) return asked;
  // A heap's free bytes may serve a part of its block.
  const bool part = diagnosis.requester.bytes < diagnosis.failure.requested;
  return StrFormat("%s (%s %s)", asked, charged, part ? "of it new" : "in whole segments");
}

std::string TakenClause(const Diagnosis& diagnosis) {
  const auto uses = UsesOfLimit(diagnosis, [](const Holder&) { return false; });
  return uses.empty() ? "" : "; taken: " + absl::StrJoin(uses, ", ");
}

}  // namespace

std::string FormatWait(const Diagnosis& wait) {
  return StrFormat("%s on device %d: %s%s", RequestText(wait), wait.failure.device, Cause(wait),
                   TakenClause(wait));
}

std::string FormatRefusal(const Diagnosis& refusal) {
  std::string line = StrFormat("%s for '%s' on device %d was refused: %s", RequestText(refusal),
                               refusal.requester.domain, refusal.failure.device, Cause(refusal));
  line += TakenClause(refusal);
  if (!refusal.asks.empty()) {
    line += "; asking clients to give back brought " + FormatBytes(refusal.given_back);
  }
  return line + "; what would help: " + Remedy(refusal);
}

std::vector<std::string> FormatExplanation(const Diagnosis& diagnosis, Instant now,
                                           std::optional<uint32_t> viewer) {
  const auto shows_command = [&](const Holder& holder) { return !viewer || viewer == holder.uid; };
  const std::string who = NameHolder(diagnosis.requester, shows_command(diagnosis.requester));
  const std::string what =
      StrFormat("%s on device %d", RequestText(diagnosis), diagnosis.failure.device);
  const std::string waited = FormatDuration(diagnosis.waited);
  const bool at_once = diagnosis.waited < std::chrono::milliseconds(1);
  std::vector<std::string> lines = {
      diagnosis.waiting
          ? StrFormat("%s has waited %s for %s.", who, waited, what)
          : StrFormat("%s was refused %s, %s ago%s.", who, what, FormatDuration(now - diagnosis.at),
                      at_once ? "" : ", after waiting " + waited),
      "Why: " + Cause(diagnosis) + "."};

  const std::vector<std::string> uses = UsesOfLimit(diagnosis, shows_command);
  if (!uses.empty()) lines.emplace_back(diagnosis.waiting ? "Taken now:" : "Taken at that moment:");
  for (const std::string& use : uses) lines.push_back("  " + use);

  const size_t before_unspilled = lines.size();
  for (const Holder& holder : diagnosis.holders) {
    if (holder.why_unspilled.empty()) continue;
    if (lines.size() == before_unspilled) lines.emplace_back("Cannot be spilled:");
    lines.push_back(StrFormat("  %s of %s: %s", FormatBytes(holder.unspilled),
                              NameHolder(holder, false), holder.why_unspilled));
  }

  if (diagnosis.earlier_asks > 0) {
    lines.push_back(StrFormat("Asked to give back (the last %d of %d):", diagnosis.asks.size(),
                              diagnosis.asks.size() + diagnosis.earlier_asks));
  } else if (!diagnosis.asks.empty()) {
    lines.emplace_back("Asked to give back:");
  } else if (!diagnosis.holders.empty() && diagnosis.prospect != SpillProspect::kServed &&
             diagnosis.failure.reason != FailureReason::kQueued) {
    lines.emplace_back(
        "Nobody was asked to give back: no holder could spare anything that would help.");
  }
  for (const AskRecord& ask : diagnosis.asks) lines.push_back(AskLine(ask));
  lines.push_back(StrFormat("What would %s: %s.", diagnosis.waiting ? "help" : "have helped",
                            Remedy(diagnosis)));
  return lines;
}

}  // namespace mb::core
