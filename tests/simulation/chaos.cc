// SimulateChaos: clients, operators and devices that do anything at random.

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "tests/daemon/core/random.h"
#include "tests/simulation/checked_node.h"
#include "tests/simulation/shared_buffer_actor.h"

namespace mb::core {
namespace {

using std::chrono::milliseconds;

constexpr uint64_t kBudgetMiB = 4096;

Settings RandomSettings(Random& random) {
  Settings settings;
  const bool gpu = random.OneIn(2);
  settings.devices.resize(random.OneIn(3) ? 2 : 1, {"", MiB(kBudgetMiB + (gpu ? 128 : 0)),
                                                    MiB(kBudgetMiB), gpu ? MiB(64) : Bytes(), gpu});
  return settings;
}

class Chaos final : public CheckedNode {
 public:
  Chaos(Random& random, const Settings& settings)
      : CheckedNode(settings),
        settings_(settings),
        random_(random),
        // Small crowds meet rare states sooner, and large ones make long queues.
        actors_(random.OneIn(12) ? random.Between(200, 400) : random.Between(3, 24)),
        releases_fail_(random.OneIn(8)),
        restarts_(random.OneIn(3)) {}

  Outcome Run(uint64_t steps) {
    outcome_.most_clients = actors_.size();
    if (restarts_) Restart(settings_);
    for (int i = 0; i < 6; ++i) SetDomain();
    while (outcome_.steps < steps && Check()) Step();
    for (Actor& actor : actors_) {
      Die(actor);
      Check();
    }
    return Finish();
  }

  void Notify(ClientId client, const Notice& notice) override {
    const auto* pressure = std::get_if<Pressure>(&notice);
    if (pressure == nullptr) return;
    const auto [actor, domain] = clients_.at(client);
    CheckAsk(domain, *pressure);
    actors_[actor].asks.push_back(*pressure);
  }

 private:
  struct Owned {
    ChargeId id{};
    ChargeKind kind = ChargeKind::kSegment;
    DeviceIndex device = 0;
    Bytes size;
  };
  struct Actor {
    Peer peer;  // Has no process while the actor is dead.
    Attachment attachment;
    uint64_t requests = 0;
    std::vector<Owned> owned;
    std::vector<ReuseHoldId> holds;
    std::deque<Pressure> asks;
    CallId last_call{};
    ChargeRequest last_request;
    FailureId unreported{};
    int waiting = 0;
    Instant stalled_until{};
    SharedBufferActor buffer_actor;
    GrantedCharge fresh;

    Caller caller() const { return {peer.process, attachment.client}; }
    RequestId NextRequest() { return RequestId{++requests}; }
  };

  void Step() {
    const uint64_t roll = random_.Below(1000);
    if (roll < 250 && StepDevice(RandomDevice())) return;
    if (roll < 330) {
      const uint64_t span = random_.OneIn(50) ? 12000 : 2000 / actors_.size();
      StepClock(Now() + milliseconds(random_.Between(1, span)));
    } else if (roll < 334) {
      Operate();
    } else if (roll < 338) {
      Disturb();
    } else if (roll < 340 && restarts_) {
      KillDaemon();
    } else {
      Act(random_.Pick(actors_));
    }
  }

  void Act(Actor& actor) {
    if (Raw(actor.peer.process) == 0) return Attach(actor);
    if (actor.stalled_until > Now() && !random_.OneIn(100)) return;
    if (!actor.asks.empty() && !random_.OneIn(4)) return AnswerAsk(actor);
    if (Raw(actor.unreported) != 0 && random_.OneIn(2)) return Report(actor);
    if (random_.OneIn(8)) return Share(actor);
    const uint64_t roll = random_.Below(100);
    if (roll < 44 && (actor.waiting == 0 || random_.OneIn(8))) return Ask(actor);
    if (roll < 84 && !actor.owned.empty() && (actor.waiting == 0 || random_.OneIn(8))) {
      return Free(actor, random_.Below(actor.owned.size()));
    }
    if (roll < 84) return;
    switch (roll) {
      case 84:
      case 85:
        return Die(actor);
      case 86:
        actor.stalled_until = Now() + milliseconds(random_.Below(15000));
        return;
      case 87:
        return broker.Cancel(actor.last_call);
      case 88:
      case 89:  // The reply was lost, or the callback asked for another attempt.
        if (Raw(actor.last_request.id) != 0) Send(actor, actor.last_request);
        return;
      case 90:
        return Undo(actor);
      case 91:
        return Hold(actor);
      case 92:
        broker.DescribeWait(actor.caller()).IgnoreError();
        return broker.OnConnection(actor.peer.process, random_.OneIn(2));
      case 93:
        return broker.SetOffer(actor.caller(), {random_.OneIn(2), random_.OneIn(3)}).IgnoreError();
      case 94:
        return broker.TrimPool(Open({IndexOf(actor)}), actor.caller(), RandomDevice());
      case 95:
        return Leave(actor);
      case 96:
        return Recover(actor);
      default:
        return Shrink(actor);
    }
  }

  void Attach(Actor& actor, uint64_t image = 1) {
    if (image == 1) {
      ++processes_;
      actor.peer = {ProcessId{processes_}, static_cast<uint32_t>(processes_),
                    static_cast<uint32_t>(random_.Below(2)), "user"};
      actor.peer.admin = actor.peer.uid == 0;
    }
    AttachRequest request{.domain = RandomDomain(), .image = image};
    if (random_.OneIn(6)) request.domain = random_.Pick(actors_).attachment.domain;
    if (random_.OneIn(4)) request.devices = {RandomDevice()};
    if (random_.OneIn(4)) request.peak = SizeSpec(RandomSize() * 4);
    if (random_.OneIn(actors_.size() > 100 ? 12 : 4)) {
      // Only an operator may ask for more than the parent's priority.
      request.job = {.priority =
                         static_cast<int32_t>(random_.Below(3)) - (actor.peer.admin ? 0 : 2)};
      if (random_.OneIn(2)) request.job->min = SizeSpec(RandomSize());
      if (random_.OneIn(2)) request.job->peak = SizeSpec(RandomSize() * 6);
      request.job->bind_on_use = random_.OneIn(2);
    }
    const absl::StatusOr<Attachment> attachment = broker.Attach(actor.peer, request);
    Check();
    if (!attachment.ok()) return Die(actor);
    actor = {.peer = actor.peer, .attachment = *attachment};
    clients_[attachment->client] = {IndexOf(actor), attachment->domain_id};
    if (random_.OneIn(2)) broker.SetOffer(actor.caller(), {true, random_.OneIn(3)}).IgnoreError();
  }

  void Die(Actor& actor) {
    broker.OnDeath(actor.peer.process);
    actor = {};
  }

  // Detaches or calls exec, and attaches again from the same process.
  void Leave(Actor& actor) {
    if (random_.OneIn(2)) broker.Detach(actor.caller()).IgnoreError();
    Check();
    Attach(actor, 2 + outcome_.steps);
  }

  void Ask(Actor& actor) {
    ChargeRequest request{
        .id = actor.NextRequest(), .device = RandomDevice(), .size = RandomSize()};
    if (!random_.OneIn(3))
      request.wait = milliseconds(random_.Below(random_.OneIn(2) ? 30000 : 500));
    request.has_callback = random_.OneIn(4);
    const uint64_t roll = random_.Below(20);
    if (roll < 4) request.kind = ChargeKind::kReservation;
    if (roll == 4) request.kind = ChargeKind::kLazySegment;
    if (roll == 5) request.count = static_cast<uint32_t>(random_.Between(2, 4));
    if (roll == 0 || roll == 6 || roll == 7 || roll == 17) request.preferred = request.size * 4;
    if (roll == 8 && random_.OneIn(10)) request.size = Bytes::Unlimited() - Bytes(random_.Below(2));
    if (random_.OneIn(3)) request.backing = Backing::kVmm;
    if (roll == 9 || roll == 10) AskForChunks(request);
    request.only_if_room = (roll == 10 || roll == 11) && random_.OneIn(2);
    if (roll == 18) request.slack = RandomSize();
    if (roll == 1 && random_.OneIn(2)) {
      (random_.OneIn(4) ? request.empty : request.bind_only) = true;
      request.for_context = request.bind_only && random_.OneIn(3);
      request.size = Bytes();
    }
    if (roll > 16 && !actor.owned.empty()) {
      const Owned& target = random_.Pick(actor.owned);
      if (target.kind == ChargeKind::kReservation) request.kind = target.kind;
      if (target.kind == ChargeKind::kLazySegment) request.size = target.size;
      if (target.kind != ChargeKind::kSegment) request.target = target.id;
    }
    Send(actor, request);
  }

  void Share(Actor& actor) {
    if (actor.buffer_actor.fills() && Raw(actor.fresh.id) == 0 && actor.waiting == 0) {
      return Send(actor, {.id = actor.NextRequest(),
                          .device = RandomDevice(),
                          .size = RandomSize(),
                          .wait = milliseconds(random_.Below(5000)),
                          .to_share = true});
    }
    const auto open = [&](const OpenRequest& request) {
      const CallId call = Open({IndexOf(actor)});
      broker.OpenShared(call, actor.caller(), request);
      return call;
    };
    const GrantedCharge fresh = std::exchange(actor.fresh, {});
    if (actor.buffer_actor.Act(random_, broker, actor.peer, actor.attachment.client,
                               actor.NextRequest(), open, fresh)) {
      std::erase_if(actor.owned, [&](const Owned& owned) { return owned.id == fresh.id; });
    }
  }

  void AskForChunks(ChargeRequest& request) {
    request.chunks.resize(random_.Between(1, 6));
    for (Bytes& chunk : request.chunks) chunk = RoundUp(RandomSize(), kSegmentUnit);
    request.count = static_cast<uint32_t>(random_.Between(1, request.chunks.size()));
    request.size = Bytes();
  }

  void Send(Actor& actor, const ChargeRequest& request) {
    actor.last_request = request;
    actor.last_call = Open({IndexOf(actor), actor.attachment.domain_id, actor.peer.uid, request});
    ++actor.waiting;
    broker.Charge(actor.last_call, actor.caller(), request);
  }

  void OnAnswer(const OpenCall& call, const Answer& answer) override {
    Actor& actor = actors_[call.actor];
    if (Raw(call.request.id) != 0) --actor.waiting;
    if (const auto* refusal = std::get_if<Refusal>(&answer)) actor.unreported = refusal->id;
    if (const auto* opened = std::get_if<Opened>(&answer)) actor.buffer_actor.OnOpened(*opened);
    const auto* grant = std::get_if<Grant>(&answer);
    if (grant == nullptr) return;
    if (call.request.to_share) actor.fresh = grant->charges.front();
    for (const GrantedCharge& charge : grant->charges) {
      std::erase_if(actor.owned, [&](const Owned& owned) { return owned.id == charge.id; });
      actor.owned.push_back({charge.id, call.request.kind, grant->device, charge.size});
    }
  }

  void Free(Actor& actor, size_t index) {
    const FreeRequest request{actor.NextRequest(), {actor.owned[index].id}, !random_.OneIn(5)};
    actor.owned.erase(actor.owned.begin() + static_cast<ptrdiff_t>(index));
    broker.Free(Open({IndexOf(actor)}), actor.caller(), request);
  }

  void Undo(Actor& actor) {
    broker.Free(Open({IndexOf(actor)}), actor.caller(),
                {.id = actor.NextRequest(), .undo = actor.last_request.id});
  }

  void Shrink(Actor& actor) {
    if (actor.owned.empty()) return;
    Owned& owned = random_.Pick(actor.owned);
    const Bytes by(random_.Below(owned.size.count() + 1));
    if (owned.kind == ChargeKind::kReservation) owned.size -= by;
    const auto slack = random_.OneIn(2) ? std::optional(RandomSize()) : std::nullopt;
    broker.Shrink(actor.caller(), actor.NextRequest(), owned.id, by, slack).IgnoreError();
  }

  void Hold(Actor& actor) {
    if (!actor.holds.empty()) {
      broker.EndHold(actor.caller(), actor.NextRequest(), actor.holds.back()).IgnoreError();
      actor.holds.pop_back();
    } else if (random_.OneIn(4)) {
      actor.holds.push_back(*broker.BeginHold(actor.caller(), actor.NextRequest(), RandomDevice()));
    }
  }

  void AnswerAsk(Actor& actor) {
    Pressure& ask = actor.asks.front();
    const auto idle = std::find_if(actor.owned.begin(), actor.owned.end(),
                                   [&](const Owned& owned) { return owned.device == ask.device; });
    if (idle != actor.owned.end() && !ask.bytes.zero() && !random_.OneIn(3)) {
      ask.bytes -= idle->size;
      return Free(actor, idle - actor.owned.begin());
    }
    const AskId id = ask.ask;
    actor.asks.pop_front();
    broker.AnswerPressure(actor.caller(), id).IgnoreError();
  }

  void Report(Actor& actor) {
    const FailureReport report{.subject = std::exchange(actor.unreported, FailureId{}),
                               .action = FailureAction::kRetry};
    broker.ReportFailure(actor.caller(), report).IgnoreError();
  }

  // Ids start from 1 again, as if the wall clock had stepped back.
  void KillDaemon() {
    std::set<ChargeId> stored;
    for (const SharedStatus& buffer : broker.ListShared({.admin = true})) {
      const Sealed* sealed = buffer.sealed.get();
      if (sealed != nullptr && devices[sealed->device].memory.contains(sealed->id) &&
          random_.OneIn(2)) {
        stored.insert(sealed->id);
      }
    }
    CheckRestart(settings_, stored);
    for (Actor& actor : actors_) {
      actor.asks.clear();
      if (random_.OneIn(2)) broker.SetOffer(actor.caller(), {true, false}).IgnoreError();
    }
  }

  // Hands a shared buffer back, or asks for a segment's memory anew.
  void Recover(Actor& actor) {
    for (const ChargeId id : broker.DescriptorsWantedFrom(actor.caller())) {
      const auto take = [&](const Sealed& sealed) {
        devices[sealed.device].memory.emplace(id, sealed.charged);
        devices[sealed.device].backed += sealed.charged;
        return absl::OkStatus();
      };
      if (!broker.HandBack(actor.peer.process, id, take).ok())
        Fail("a wanted descriptor was refused");
    }
    if (actor.owned.empty()) return;
    const Owned owned = random_.Pick(actor.owned);
    const ChargeRequest like{.size = owned.size, .target = owned.id};
    broker.Reissue(Open({IndexOf(actor), actor.attachment.domain_id, actor.peer.uid, like}),
                   actor.caller(), {owned.id});
  }

  void Operate() {
    const uint64_t roll = random_.Below(20);
    if (roll < 12) return SetDomain();
    if (roll < 14) return broker.RemoveDomain(RandomDomain()).IgnoreError();
    if (roll < 15) return broker.Explain({}, std::nullopt).IgnoreError();
    if (frozen_.empty() && roll == 15) {
      broker.FreezeDomain(frozen_ = RandomDomain(), true).IgnoreError();
    } else if (!frozen_.empty()) {
      broker.FreezeDomain(std::exchange(frozen_, ""), false).IgnoreError();
    }
  }

  void SetDomain() {
    DomainChange change;
    if (random_.OneIn(2)) change.min = SizeSpec(MiB(random_.Below(4) * random_.Below(400)));
    if (random_.OneIn(2)) change.max = SizeSpec(MiB(random_.Between(200, kBudgetMiB)));
    if (random_.OneIn(6)) change.max = SizeSpec::Unlimited();
    if (random_.OneIn(3)) change.priority = static_cast<int32_t>(random_.Below(3));
    if (random_.OneIn(3)) change.kind = DomainKind::kCache;
    if (random_.OneIn(4)) change.pool = static_cast<PoolPolicy>(random_.Between(1, 3));
    if (random_.OneIn(4)) change.reclaim_at = SizeSpec(MiB(random_.Below(1000)));
    if (random_.OneIn(4)) change.devices = std::vector<DeviceIndex>();
    if (random_.OneIn(12)) change.devices = {{RandomDevice()}};
    broker.SetDomain(RandomDomain(), change).IgnoreError();
  }

  void Disturb() {
    const DeviceIndex index = RandomDevice();
    FakeDevice& device = devices[index];
    const uint64_t roll = random_.Below(40);
    if (roll < 6) device.fail_next_create = absl::ResourceExhaustedError("injected");
    if (roll == 6) device.fail_next_create = absl::InternalError("injected");
    if (roll % 8 == 7 && releases_fail_) {
      device.fail_next_release = absl::InternalError("injected");
    }
    if (roll > 7 && roll < 16) {
      const Bytes room = device.total - device.backed;
      device.outside.used = Bytes(random_.OneIn(3) ? random_.Below(room.count() + 1) : 0);
    }
    // A hang keeps the waiters and a loss refuses them. Both recall the orders under way.
    if (roll == 38) broker.OnDeviceHealth(index, "the driver hangs", /*hangs=*/true);
    if (roll == 39) broker.OnDeviceHealth(index, "it is lost");
    if (roll != 38) broker.OnDeviceHealth(index, "");
    if (roll >= 16) broker.OnSample(index, device.outside, false);
  }

  size_t IndexOf(const Actor& actor) const { return &actor - actors_.data(); }
  DeviceIndex RandomDevice() { return static_cast<DeviceIndex>(random_.Below(devices.size())); }

  std::string RandomDomain() {
    static constexpr std::array kNames = {"default", "a", "a/x", "a/y", "a/y/z", "b", "b/x", "c"};
    return kNames.at(random_.Below(kNames.size()));
  }

  // Sized so that the crowd wants somewhat more than the budget.
  Bytes RandomSize() {
    const uint64_t typical = kBudgetMiB / actors_.size();
    const Bytes size = MiB(random_.Between(1, random_.OneIn(20) ? kBudgetMiB / 2 : typical));
    return random_.OneIn(4) ? size - Bytes(random_.Below(1000)) : size;
  }

  const Settings settings_;
  Random& random_;
  std::vector<Actor> actors_;
  const bool releases_fail_;
  const bool restarts_;
  std::unordered_map<ClientId, std::pair<size_t, DomainId>> clients_;  // With each one's actor.
  uint64_t processes_ = 0;
  std::string frozen_;
};

}  // namespace

Outcome SimulateChaos(uint64_t seed, uint64_t steps) {
  Random random(seed);
  return Chaos(random, RandomSettings(random)).Run(steps);
}

}  // namespace mb::core
