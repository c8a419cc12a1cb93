#include "common/events/event.h"

#include <initializer_list>

namespace mb {
namespace {

// `names` lists the enum's values in order, from 1.
template <typename Enum>
std::string NameIn(Enum value, std::initializer_list<const char*> names) {
  const uint32_t number = Raw(value);
  if (number == 0 || number > names.size()) return "unknown(" + std::to_string(number) + ")";
  return names.begin()[number - 1];
}

}  // namespace

std::string Name(RingKind kind) { return NameIn(kind, {"failures", "activity"}); }

std::string Name(EventKind kind) {
  return NameIn(kind, {"failure", "grant", "free", "wait", "reclaim", "death", "ask", "answer",
                       "eviction", "quarantine", "buffer_seal", "buffer_open", "buffer_close",
                       "buffer_removal", "buffer_eviction", "spill", "restore", "admit", "cancel"});
}

std::string Name(DomainKind kind) { return NameIn(kind, {"query", "cache"}); }

std::string Name(FailureSource source) {
  return NameIn(source, {"physical", "reservation_limit", "allocation_limit"});
}

std::string Name(FailureReason reason) {
  return NameIn(reason, {"never_fits", "no_room", "queued", "deadlock", "frozen", "driver",
                         "unhealthy", "member_limit", "suspended"});
}

std::string Name(FailureAction action) {
  return NameIn(action, {"decline", "retry", "trim_and_retry", "callback_panicked"});
}

std::string Describe(FailureReason reason) {
  switch (reason) {
    case FailureReason::kNeverFits:
      return "it can never fit";
    case FailureReason::kNoRoom:
      return "too little room was left";
    case FailureReason::kQueued:
      return "the room was kept for an earlier or more urgent request";
    case FailureReason::kDeadlock:
      return "every holder of the memory that it needed was itself waiting";
    case FailureReason::kFrozen:
      return "its domain was frozen";
    case FailureReason::kSuspended:
      return "it was suspended";
    case FailureReason::kDriver:
      return "the driver was out of memory";
    case FailureReason::kUnhealthy:
      return "the device was unhealthy";
    case FailureReason::kMemberLimit:
      return "it passed a max that the program itself had set";
  }
  return Name(reason);
}

}  // namespace mb
