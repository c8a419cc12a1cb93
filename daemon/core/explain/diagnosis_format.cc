#include "daemon/core/explain/diagnosis_format.h"

#include <array>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "daemon/core/explain/remedy.h"

namespace mb::core {
namespace {

using absl::StrFormat;

std::string DomainOf(const Diagnosis& diagnosis) {
  return diagnosis.failure.allocation_domain ? diagnosis.failure.allocation_domain->name : "";
}

std::string LimitName(const Diagnosis& diagnosis) {
  const std::string limit = FormatBytes(diagnosis.failure.limit.value_or(Bytes()));
  if (!diagnosis.failure.allocation_domain) {
    return StrFormat("the %s %s", limit,
                     diagnosis.failure.limit == diagnosis.budget ? "budget" : "capacity");
  }
  const bool own = diagnosis.limit_is_job && DomainOf(diagnosis) == diagnosis.requester.domain;
  return own ? StrFormat("the job's %s max", limit)
             : StrFormat("the %s max of '%s'", limit, DomainOf(diagnosis));
}

// " in the 4 GiB max of 'vision'" if a max is in the way, and else nothing.
std::string InMax(const Diagnosis& diagnosis) {
  return diagnosis.at_max ? " in " + LimitName(diagnosis) : "";
}

std::string FullName(const Holder& holder, bool with_command) {
  const bool named = with_command && !holder.command.empty();
  return StrFormat("%spid %d%s in '%s'", holder.user.empty() ? "" : holder.user + "'s ", holder.pid,
                   named ? " (" + holder.command + ")" : "", holder.domain);
}

std::string BufferName(const HeldBuffer& buffer) {
  return buffer.name.empty() ? "a shared buffer" : "the shared buffer " + Quote(buffer.name);
}

std::string NameIn(const Diagnosis& diagnosis, const Holder& holder) {
  return BriefName(holder, diagnosis.for_requester ? &diagnosis.requester : nullptr);
}

std::string ObstructionName(const Diagnosis& diagnosis) {
  return NameIn(diagnosis, diagnosis.obstruction->who);
}

// What has the room, as the end of "the 8 GiB budget is short by 1 GiB".
std::string CulpritClause(const Diagnosis& diagnosis) {
  switch (CulpritOf(diagnosis)) {
    case Culprit::kOutside:
      return StrFormat(", because %s is used outside the broker",
                       FormatBytes(diagnosis.outside.bytes));
    case Culprit::kSharedBuffer:
      return StrFormat(", and %s holds %s", BufferName(diagnosis.buffers.front()),
                       FormatBytes(diagnosis.buffers.front().bytes));
    case Culprit::kHolder:
      return StrFormat(
          ", and %s %s %s%s", ObstructionName(diagnosis),
          diagnosis.obstruction->kind == Obstruction::kGuarantee ? "is guaranteed" : "holds",
          FormatBytes(diagnosis.obstruction->who.bytes),
          diagnosis.prospect == SpillProspect::kHostFull         ? " that the host has no room for"
          : diagnosis.failure.reason == FailureReason::kDeadlock ? " and waits too"
                                                                 : "");
    case Culprit::kNone:
    case Culprit::kWorkingSet:
      break;
  }
  if (diagnosis.prospect == SpillProspect::kHostFull) return ", and the host has no room to spill";
  const bool alone = diagnosis.failure.reason == FailureReason::kDeadlock;
  return alone && !diagnosis.limit_is_job ? ", and nobody else has memory to give back" : "";
}

std::string LackOfRoom(const Diagnosis& diagnosis) {
  if (diagnosis.prospect == SpillProspect::kOnItsTurn) {
    const std::string other =
        diagnosis.obstruction ? ObstructionName(diagnosis) : "another process";
    return StrFormat("%s while %s %s, since they do not fit together%s",
                     diagnosis.restores ? "paused" : "held back", other,
                     diagnosis.outranked ? "works at a higher priority" : "has its turn",
                     InMax(diagnosis));
  }
  const std::string lack = StrFormat("%s is short by %s", LimitName(diagnosis),
                                     FormatBytes(diagnosis.failure.shortfall.value_or(Bytes())));
  if (diagnosis.prospect == SpillProspect::kServed) {
    return lack + ", which is being spilled to the host";
  }
  const bool deadlock = diagnosis.failure.reason == FailureReason::kDeadlock &&
                        CulpritOf(diagnosis) == Culprit::kHolder;
  return (deadlock ? "in a deadlock, " : "") + lack + CulpritClause(diagnosis);
}

std::string Cause(const Diagnosis& diagnosis) {
  const FailureInfo& failure = diagnosis.failure;
  const std::string shortfall = FormatBytes(failure.shortfall.value_or(Bytes()));
  if (CulpritOf(diagnosis) == Culprit::kWorkingSet) {
    const bool lent = diagnosis.obstruction->kind == Obstruction::kLent;
    return ObstructionName(diagnosis) + (lent ? " will need its cache back" : " needs that room");
  }
  if (diagnosis.held_for_peaks && !diagnosis.blocker) {
    return StrFormat("it fits, but would leave too little of %s for the %s", LimitName(diagnosis),
                     diagnosis.binds ? "declared peaks" : "bursts that are under way");
  }
  switch (failure.reason) {
    case FailureReason::kNeverFits:
      if (!diagnosis.absent_devices.empty()) {
        return StrFormat("'%s' may not use that device, and its own device %s is absent",
                         DomainOf(diagnosis), Quote(diagnosis.absent_devices));
      }
      if (diagnosis.barred) return StrFormat("'%s' may not use that device", DomainOf(diagnosis));
      if (!diagnosis.contexts.zero()) {
        return StrFormat("it can never fit in %s beside a context", LimitName(diagnosis));
      }
      return StrFormat("it can never fit in %s%s", LimitName(diagnosis),
                       diagnosis.guaranteed.zero()
                           ? ""
                           : StrFormat(", of which %s is guaranteed to others",
                                       FormatBytes(diagnosis.guaranteed)));
    case FailureReason::kNoRoom:
    case FailureReason::kDeadlock:
      return LackOfRoom(diagnosis);
    case FailureReason::kQueued:
      if (diagnosis.blocker && diagnosis.blocker->bytes.zero()) {
        return StrFormat("the room is kept for %s, whose turn has begun",
                         NameIn(diagnosis, *diagnosis.blocker));
      }
      if (diagnosis.blocker) {
        return StrFormat("the room%s is kept for %s, which waits for %s", InMax(diagnosis),
                         NameIn(diagnosis, *diagnosis.blocker),
                         FormatBytes(diagnosis.blocker->bytes));
      }
      return diagnosis.spilling ? "its own spill to the host must end first"
                                : "the room is kept for a process whose turn has begun";
    case FailureReason::kFrozen:
      return StrFormat("'%s' is frozen", DomainOf(diagnosis));
    case FailureReason::kSuspended:
      return "it is suspended";
    case FailureReason::kDriver:
      return StrFormat("the driver is out of memory although the daemon saw room (%s)",
                       diagnosis.detail);
    case FailureReason::kUnhealthy:
      return "the device is unhealthy: " + diagnosis.detail;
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

// Each use of the limit, as "4 GiB by ana's pid 7 in 'a'".
template <typename ShowsCommand>
std::vector<std::string> UsesOfLimit(const Diagnosis& diagnosis, ShowsCommand shows_command) {
  std::vector<std::string> uses;
  for (const Holder& holder : diagnosis.holders) {
    uses.push_back(
        StrFormat("%s by %s", FormatBytes(holder.bytes), FullName(holder, shows_command(holder))));
    if (!holder.spilled.zero()) uses.back() += " (and " + FormatBytes(holder.spilled) + " spilled)";
  }
  if (diagnosis.other_holders > 0)
    uses.push_back(StrFormat("smaller amounts by %d more", diagnosis.other_holders));
  for (const HeldBuffer& buffer : diagnosis.buffers) {
    uses.push_back(StrFormat("%s by %s in %s (%s)", FormatBytes(buffer.bytes), BufferName(buffer),
                             Quote(buffer.domain), buffer.uses > 0 ? "open" : "kept"));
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
  if (!diagnosis.contexts.zero() && diagnosis.failure.reason != FailureReason::kNeverFits) {
    uses.push_back(FormatBytes(diagnosis.contexts) + " for the contexts of guaranteed domains");
  }
  if (!diagnosis.uncharged.bytes.zero()) {
    uses.push_back(UnmanagedUse(diagnosis.uncharged, "by jobs, mostly for their CUDA contexts"));
  }
  if (!diagnosis.outside.bytes.zero()) {
    uses.push_back(UnmanagedUse(diagnosis.outside, "outside the broker"));
  }
  return uses;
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

}  // namespace

std::string FormatWait(const Diagnosis& wait) {
  return StrFormat("%s on device %d: %s; %s", RequestText(wait), wait.failure.device, Cause(wait),
                   Remedy(wait));
}

std::string FormatRefusal(const Diagnosis& refusal) {
  return StrFormat("%s on device %d was refused: %s; %s", RequestText(refusal),
                   refusal.failure.device, Cause(refusal), Remedy(refusal));
}

std::string FormatWaitsFor(const Waiter& waiter, const std::optional<Obstruction>& obstruction) {
  if (IsOutranked(waiter, obstruction)) return "a higher priority";
  if (waiter.prospect == SpillProspect::kOnItsTurn) return "its turn";
  if (waiter.prospect == SpillProspect::kServed) return "a spill";
  const Obstacle& obstacle = waiter.obstacle;
  if (obstruction) {
    constexpr std::array kParts = {"", "the min of ", "the cache of ", ""};
    return kParts.at(obstruction->kind) + BriefName(obstruction->who);
  }
  switch (obstacle.reason) {
    case FailureReason::kQueued:
      return obstacle.held_for_peaks ? "a burst to end" : "an earlier request";
    case FailureReason::kFrozen:
      return "a thaw";
    case FailureReason::kSuspended:
      return "a resume";
    case FailureReason::kDriver:
    case FailureReason::kUnhealthy:
      return "the driver";
    default:
      return obstacle.limit->domain() != nullptr ? "room under a max" : "room";
  }
}

std::string FormatWaitForHolder(const Holder& waiter, Duration waited, DeviceIndex device,
                                const Obstruction& obstruction) {
  constexpr std::array kVerbs = {"holds", "is guaranteed", "needs", "needs"};
  return StrFormat("%s has waited %s for %s on device %d, where this job %s %s",
                   BriefName(waiter, &obstruction.who), FormatDuration(waited),
                   FormatBytes(waiter.bytes), device, kVerbs.at(obstruction.kind),
                   FormatBytes(obstruction.who.bytes));
}

std::vector<std::string> FormatExplanation(const Diagnosis& diagnosis, Instant now,
                                           std::optional<uint32_t> viewer) {
  const auto shows_command = [&](const Holder& holder) { return !viewer || viewer == holder.uid; };
  const std::string who = FullName(diagnosis.requester, shows_command(diagnosis.requester));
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

  if (diagnosis.prospect == SpillProspect::kHostFull) {
    lines.push_back(StrFormat("On the host, %s of the %s budget for spilling is taken.",
                              FormatBytes(diagnosis.host_used),
                              FormatBytes(diagnosis.host_budget)));
  }

  const size_t before_unspilled = lines.size();
  for (const Holder& holder : diagnosis.holders) {
    if (holder.why_unspilled.empty()) continue;
    if (lines.size() == before_unspilled) lines.emplace_back("Cannot be spilled:");
    lines.push_back(StrFormat("  %s of %s: %s", FormatBytes(holder.unspilled),
                              FullName(holder, false), holder.why_unspilled));
  }

  if (diagnosis.earlier_asks > 0) {
    lines.push_back(StrFormat("Asked to give back (the last %d of %d):", diagnosis.asks.size(),
                              diagnosis.asks.size() + diagnosis.earlier_asks));
  } else if (!diagnosis.asks.empty()) {
    lines.emplace_back("Asked to give back:");
  } else if (!diagnosis.holders.empty() && diagnosis.prospect < SpillProspect::kOnItsTurn &&
             CulpritOf(diagnosis) != Culprit::kWorkingSet &&
             diagnosis.failure.reason != FailureReason::kQueued) {
    lines.emplace_back(
        "Nobody was asked to give back: no holder could spare anything that would help.");
  }
  for (const AskRecord& ask : diagnosis.asks) lines.push_back(AskLine(ask));
  lines.push_back("What to do: " + Remedy(diagnosis) + ".");
  return lines;
}

}  // namespace mb::core
