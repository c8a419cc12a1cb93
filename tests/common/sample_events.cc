#include "tests/common/sample_events.h"

namespace mb::test {
namespace {

constexpr DeviceIndex kDevice = 3;

class Dice {
 public:
  explicit Dice(std::mt19937_64& random) : random_(random) {}

  bool Toss() { return random_() % 2 == 0; }

  template <typename T>
  void Roll(T& field) {
    const uint64_t edge = Toss() ? 0 : UINT64_MAX;
    field = static_cast<T>(Toss() ? edge : random_() >> random_() % 64);
  }

  template <typename T>
  void Roll(std::optional<T>& field) {
    if (Toss()) Roll(field.emplace());
  }

  void RollAll(auto&... fields) { (Roll(fields), ...); }

 private:
  std::mt19937_64& random_;
};

}  // namespace

Event FullEvent() {
  return {
      .sequence = 1,
      .kind = EventKind::kFailure,
      .device = kDevice,
      .monotonic_ns = 0x11,
      .wall_ns = 0x12,
      .pid = 0x13,
      .uid = 0x14,
      .client = ClientId{0x15},
      .domain = "vision/train",
      .generation = 0x16,
      .bytes = Bytes(0x17),
      .held = Bytes(0x18),
      .charge = ChargeId{0x19},
      .actor_pid = 0x1a,
      .actor_uid = 0x1b,
      .failure =
          FailureInfo{.device = kDevice,
                      .source = FailureSource::kAllocationLimit,
                      .reason = FailureReason::kMemberLimit,
                      .requested = Bytes(0x21),
                      .callback_attempt = 7,
                      .trim_retry_count = 5,
                      .allocation_domain = AllocationDomain{DomainKind::kCache, DomainId{0x22},
                                                            0x23, 0x24, "vision"},
                      .pool_usage = PoolUsage{Bytes(0x25), Bytes(0x26), Bytes(0x27), Bytes(0x28)},
                      .limit = Bytes(0x29),
                      .shortfall = Bytes(0x2a)},
      .action = FailureAction::kCallbackPanicked,
      .callback_generation = 0x1c};
}

Event RandomEvent(std::mt19937_64& random) {
  Dice dice(random);
  Event event{.device = kDevice};
  dice.RollAll(event.kind, event.monotonic_ns, event.wall_ns, event.pid, event.uid, event.client,
               event.generation, event.bytes, event.held, event.charge, event.actor_pid,
               event.action, event.callback_generation, event.waited_ns, event.grant_ns,
               event.duration_ns);
  if (event.actor_pid) dice.Roll(event.actor_uid.emplace());
  event.domain.resize(random() % (kMaxDomainName + 1));
  for (char& letter : event.domain) letter = static_cast<char>('a' + random() % 26);
  if (dice.Toss()) {
    event.enclosing_held.resize(random() % 9);
    for (Bytes& held : event.enclosing_held) dice.Roll(held);
    return event;
  }

  FailureInfo failure{.device = kDevice};
  dice.RollAll(failure.source, failure.reason, failure.requested, failure.callback_attempt,
               failure.trim_retry_count, failure.limit, failure.shortfall);
  if (dice.Toss()) {
    // The requester's domain or an ancestor, so a prefix of its name.
    AllocationDomain owner{.name = event.domain.substr(0, random() % (event.domain.size() + 1))};
    dice.RollAll(owner.kind, owner.id, owner.generation, owner.member_id);
    failure.allocation_domain = owner;
  }
  if (dice.Toss()) {
    PoolUsage usage;
    dice.RollAll(usage.reserved_current, usage.reserved_high, usage.used_current, usage.used_high);
    failure.pool_usage = usage;
  }
  event.failure = failure;
  return event;
}

}  // namespace mb::test
