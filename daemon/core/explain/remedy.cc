#include "daemon/core/explain/remedy.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/unmovable.h"
#include "daemon/core/model/spill_rules.h"

namespace mb::core {
namespace {

using absl::StrFormat;

constexpr const char* kAskForLess = "ask for less";
constexpr const char* kLargerHostBudget = "raise host_budget in [spill]";

// A size for a flag: `size` in whole GiB if it is large and `most` allows that, else in whole MiB.
std::string AsArgument(Bytes size, Bytes most) {
  const Bytes whole = RoundUp(size, GiB(1));
  if (size >= GiB(1) && (whole == size || whole <= most)) {
    return StrFormat("%dGiB", whole.count() / GiB(1).count());
  }
  return StrFormat("%dMiB", RoundUp(size, MiB(1)).count() / MiB(1).count());
}

// The words for an option of the requester's job, which depend on how the job was made.
std::string Option(const Diagnosis& diagnosis, const char* under_run, const char* in_library) {
  return diagnosis.in_library_job ? in_library : under_run;
}

std::string SmallerMin(const Diagnosis& diagnosis) {
  return "try a smaller " + Option(diagnosis, "--min", "min");
}

std::string DropNoSpill(const Diagnosis& diagnosis) {
  return "drop " + Option(diagnosis, "--no-spill", "no_spill");
}

std::string OperatorsCommand(const Diagnosis& diagnosis, const std::string& command) {
  return StrFormat("%s `membroker %s`", diagnosis.by_operator ? "try" : "ask an operator for",
                   command);
}

// Empty unless the limit is a max, and the device has room for a larger one.
std::string RaiseMax(const Diagnosis& diagnosis) {
  const FailureInfo& failure = diagnosis.failure;
  const bool never_fits = failure.reason == FailureReason::kNeverFits;
  // The shortfall of a request that never fits leaves out what its job holds already.
  const Bytes held = never_fits && diagnosis.requester.in_job && failure.pool_usage
                         ? failure.pool_usage->used_current
                         : Bytes();
  const Bytes enough = failure.limit.value_or(Bytes()) + failure.shortfall.value_or(Bytes()) + held;
  if (!failure.allocation_domain || enough > diagnosis.budget) return "";
  if (diagnosis.limit_is_allotment) return "ask the scheduler for more GPU memory";
  const std::string least = AsArgument(enough, std::min(diagnosis.outer_cap, diagnosis.budget));
  // Nobody knows how many more steps a program will take that has grown to its max in steps.
  const bool in_steps = !diagnosis.binds && (!never_fits || !held.zero());
  const std::string size = in_steps ? "SIZE" : least;
  std::string remedy =
      diagnosis.limit_made_by_run ? StrFormat("try `membroker run --max %s`", size)
      : diagnosis.limit_is_job
          ? "start the job with " + (in_steps ? "a larger max" : "a max of " + size)
          : OperatorsCommand(diagnosis, StrFormat("domain set %s --max %s",
                                                  failure.allocation_domain->name, size));
  if (in_steps)
    remedy += StrFormat(" (at least %s, and more if the program goes on growing)", least);
  return enough > diagnosis.outer_cap ? remedy + ", and as much for the domain over it" : remedy;
}

// For a request that the daemon would serve in the end.
std::string Patience(const Diagnosis& diagnosis) {
  return diagnosis.waiting ? "it goes on by itself" : "try a longer wait";
}

// For a request that only the end of another job would make room for.
std::string AwaitEnd(const Diagnosis& diagnosis, const char* job) {
  return diagnosis.waiting ? StrFormat("it goes on when %s ends", job) : "try a longer wait";
}

std::string RemedyForWorkingSet(const Diagnosis& diagnosis) {
  if (diagnosis.binds) {
    return SmallerMin(diagnosis) +
           (diagnosis.may_outrank ? ", or a higher " + Option(diagnosis, "--priority", "priority")
                                  : ", or ask an operator for a higher priority");
  }
  if (diagnosis.for_context) return AwaitEnd(diagnosis, "that job");
  if (diagnosis.movable) return kLargerHostBudget;
  if (diagnosis.no_spill) {
    return DropNoSpill(diagnosis) +
           (diagnosis.has_peak ? "" : ", or declare a " + Option(diagnosis, "--peak", "peak"));
  }
  if (diagnosis.has_peak) return "declare a larger peak";
  return Option(diagnosis, "declare a peak, as with `membroker run --peak`", "declare a peak");
}

// Why the largest process of `who` is not being spilled.
std::string_view WhyUnspilled(const Diagnosis& diagnosis, const Holder& who) {
  const auto found = std::ranges::find_if(diagnosis.holders, [&](const Holder& holder) {
    return who.pid != 0 ? holder.pid == who.pid : holder.domain == who.domain;
  });
  return found == diagnosis.holders.end() ? std::string_view() : found->why_unspilled;
}

std::string RemedyForHolder(const Diagnosis& diagnosis) {
  const auto& [kind, who, priority] = *diagnosis.obstruction;
  if (kind == Obstruction::kHolds) {
    const std::string_view why = WhyUnspilled(diagnosis, who);
    if (why == kDoesNotAnswer) return "that job seems stopped, and can spill once it is continued";
    if (why == kJobHasNoSpill && diagnosis.waiting)
      return "that job could spill without --no-spill";
    if (why == kSeesSeveralGpus) return "that job could spill if it were run with --device";
  }
  if (!diagnosis.waiting || kind == Obstruction::kGuarantee) return AwaitEnd(diagnosis, "that job");
  if (who.user.empty()) return "it goes on when that frees some";
  if (who.uid == diagnosis.requester.uid) return "free some of that";
  return StrFormat("ask %s to free some", who.user);
}

std::string RemedyForLackOfRoom(const Diagnosis& diagnosis) {
  if (diagnosis.held_for_peaks) return AwaitEnd(diagnosis, "another job");
  if (diagnosis.outranked && diagnosis.waiting) return "it goes on when that job rests";
  if (diagnosis.prospect >= SpillProspect::kOnItsTurn) return Patience(diagnosis);
  if (diagnosis.prospect == SpillProspect::kHostFull) return kLargerHostBudget;
  const Culprit culprit = CulpritOf(diagnosis);
  if (culprit == Culprit::kSharedBuffer && diagnosis.buffers.front().uses == 0) {
    return "try `membroker buffer rm`";
  }
  if (std::string raise = RaiseMax(diagnosis); !raise.empty()) return raise;
  if (culprit == Culprit::kOutside) return "`nvidia-smi` shows by whom";
  if (diagnosis.failure.reason == FailureReason::kDeadlock && culprit == Culprit::kHolder) {
    if (diagnosis.no_spill) return DropNoSpill(diagnosis);
    return diagnosis.has_peak ? "declare a larger peak" : "declare a peak, so that they take turns";
  }
  return culprit == Culprit::kHolder ? RemedyForHolder(diagnosis) : kAskForLess;
}

std::string RemedyIfItNeverFits(const Diagnosis& diagnosis) {
  if (!diagnosis.absent_devices.empty()) return "use another domain";
  if (diagnosis.barred) return "use another device";
  if (std::string raise = RaiseMax(diagnosis); !raise.empty()) return raise;
  return diagnosis.binds ? SmallerMin(diagnosis) : kAskForLess;
}

}  // namespace

std::string Remedy(const Diagnosis& diagnosis) {
  if (CulpritOf(diagnosis) == Culprit::kWorkingSet) return RemedyForWorkingSet(diagnosis);
  switch (diagnosis.failure.reason) {
    case FailureReason::kNeverFits:
      return RemedyIfItNeverFits(diagnosis);
    case FailureReason::kNoRoom:
    case FailureReason::kDeadlock:
      return RemedyForLackOfRoom(diagnosis);
    case FailureReason::kQueued:
      return Patience(diagnosis);
    case FailureReason::kDriver:
      return "`nvidia-smi` shows who has it";
    case FailureReason::kFrozen:
      return OperatorsCommand(diagnosis,
                              "domain thaw " + diagnosis.failure.allocation_domain->name);
    case FailureReason::kSuspended:
      return StrFormat("try `membroker resume %s`", diagnosis.suspended);
    case FailureReason::kUnhealthy:
      return "use another device, or see `membroker doctor`";
    case FailureReason::kMemberLimit:
      break;
  }
  return "free some of its blocks, or raise its max in the program";
}

}  // namespace mb::core
