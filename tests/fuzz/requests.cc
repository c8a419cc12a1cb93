// Sequences of requests, well-formed or not, from several processes to the daemon's core, which
// is restarted now and then.

#include <array>
#include <set>

#include "daemon/core/domains/desired_config.h"
#include "tests/daemon/core/fake_node.h"
#include "tests/daemon/core/status_of.h"
#include "tests/fuzz/choices.h"
#include "tests/fuzz/target.h"

namespace mb::fuzz {
namespace {

using core::Caller;
using core::ChargeKind;

core::Settings ChooseSettings(Choices& choices) {
  core::Settings settings{.devices = {{"GPU-a", MiB(512), MiB(480), MiB(16), /*sampled=*/true},
                                      {"GPU-b", MiB(256), MiB(256)}}};
  if (choices.Seldom()) settings.per_user = {SizeSpec(MiB(300)), SizeSpec(MiB(64)), 1};
  return settings;
}

class Node final : public core::FakeNode {
 public:
  Node(const core::Settings& settings, Choices& choices)
      : FakeNode(settings), in_(choices), settings_(settings) {
    Restart(settings_);
    for (uint32_t slot = 0; slot < peers_.size(); ++slot) Spawn(slot);
  }

  void Step() {
    static constexpr std::array kSteps = {
        &Node::Attach, &Node::Charge,  &Node::Charge, &Node::Free, &Node::Minor,
        &Node::Share,  &Node::Operate, &Node::Device, &Node::Wait, &Node::Process};
    (this->*kSteps[in_.Below(kSteps.size())])();
    RequireOk(broker.CheckInvariants());
  }

  void Finish() {
    Require(JournalAgrees(), "the journal holds the core's state");
    for (const core::Peer& peer : peers_) broker.OnDeath(peer.process);
    for (const core::SharedStatus& buffer : broker.ListShared(peers_[0])) {
      RequireOk(broker.RemoveShared(peers_[0], {buffer.name, buffer.owner_uid}));
    }
    DrainDevices();
    Advance(std::chrono::minutes(1));
    RequireOk(broker.CheckInvariants());
    Require(open_.empty(), "every call is answered");
    const v1::GetStatusResponse report = core::StatusOf(broker);
    for (int index = 0; index < report.devices_size(); ++index) {
      const v1::DeviceStatus& status = report.devices(index);
      Require(status.held_bytes() == status.quarantined_bytes(),
              "usage is zero once all have died");
      Require(devices[index].backed == Bytes(status.cached_bytes() + status.quarantined_bytes()),
              "no memory leaks");
    }
  }

  void Reply(core::CallId call, core::Answer answer) override {
    Require(open_.erase(call) == 1, "a call is answered once");
    if (const auto* grant = std::get_if<core::Grant>(&answer)) {
      for (const core::GrantedCharge& charge : grant->charges) {
        if (charges_.size() < 256) charges_.push_back(charge.id);
      }
    } else if (const auto* refusal = std::get_if<core::Refusal>(&answer)) {
      RequireClear(absl::ResourceExhaustedError(refusal->message));
      failures_.push_back(refusal->id);
    } else if (const auto* opened = std::get_if<core::Opened>(&answer)) {
      uses_.push_back(opened->use);
    } else if (const auto* error = std::get_if<absl::Status>(&answer)) {
      RequireClear(*error);
    }
  }
  void Record(RingKind /*ring*/, const Event& /*event*/) override {}
  void Notify(ClientId /*client*/, const core::Notice& notice) override {
    if (const auto* ask = std::get_if<core::Pressure>(&notice)) asks_.push_back(ask->ask);
  }

 private:
  static void Note(const absl::Status& status) {
    if (!status.ok()) RequireClear(status);
  }

  void Spawn(uint32_t slot) {
    const uint32_t uid = (slot + 1) / 2;
    ++spawned_;
    peers_[slot] = {.process = core::ProcessId{spawned_},
                    .pid = 100 + slot,
                    .uid = uid,
                    .user = "u" + std::to_string(uid),
                    .command = "job",
                    .admin = uid == 0};
  }

  core::CallId Call() {
    calls_.push_back(NextCall());
    open_.insert(calls_.back());
    return calls_.back();
  }
  const core::Peer& SomePeer() { return peers_[in_.Below(peers_.size())]; }
  Caller SomeCaller() {
    Caller caller = in_.Recent(callers_);
    if (in_.Seldom()) caller.process = SomePeer().process;
    return caller;
  }
  // Few, so that they repeat.
  RequestId SomeRequest() { return RequestId{in_.Below(32)}; }
  DeviceIndex SomeDevice() { return in_.Below(5) / 2; }
  std::string SomeDomain() {
    if (in_.Seldom()) return in_.Recent(attached_);
    return in_.OneOf({"", "a", "b", "a/x", "a/y", "a/x/z", "default", "users", "users/u1", "\n"});
  }
  std::string SomeBuffer() { return in_.OneOf({"p", "q", "r", "", "\x1b[2J"}); }

  void Attach() {
    core::Peer peer = SomePeer();
    if (in_.Seldom()) {
      peer.listener_domain = in_.OneOf({"a", "a/x", "b"});
      peer.admin = false;
    }
    core::AttachRequest request{.domain = SomeDomain(), .peak = in_.MaybeSpec()};
    if (in_.Flag()) {
      request.job = {in_.Spec(), in_.MaybeSpec(), in_.MaybeSpec(), std::nullopt, in_.Flag()};
      if (in_.Flag()) request.job->priority = static_cast<int32_t>(in_.Below(4)) - 1;
    }
    while (in_.Seldom()) request.devices.push_back(SomeDevice());
    request.image = in_.Seldom() ? in_.Below(3) : 1;
    request.id = SomeRequest();
    const absl::StatusOr<core::Attachment> attachment = broker.Attach(peer, request);
    if (!attachment.ok()) return Note(attachment.status());
    callers_.push_back({peer.process, attachment->client});
    attached_.push_back(attachment->domain);
  }

  void Charge() {
    const Caller caller = SomeCaller();
    core::ChargeRequest request{.id = SomeRequest(),
                                .kind = static_cast<ChargeKind>(in_.Below(3)),
                                .device = SomeDevice(),
                                .size = in_.Size(),
                                .wait = in_.Span(),
                                .has_callback = in_.Flag()};
    if (in_.Seldom()) request.preferred = in_.Size();
    if (in_.Seldom()) request.target = in_.Recent(charges_);
    if (request.kind == ChargeKind::kReservation) {
      if (in_.Seldom()) request.slack = in_.Size();
      request.empty = in_.Seldom();
      request.driver_refused = in_.Seldom();
      // As the server builds a Bind.
      if (in_.Seldom()) {
        request = {request.id, request.kind, request.device};
        request.wait = in_.Span();
        request.bind_only = true;
      }
    } else {
      if (in_.Seldom()) request.count = in_.OneOf<uint32_t>({2, 3, 9, 4097, ~0U});
      if (in_.Flag()) request.backing = Backing::kVmm;
      request.only_if_room = in_.Seldom();
      request.to_share = in_.Seldom();
      while (in_.Seldom()) request.chunks.push_back(in_.Size());
    }
    broker.Charge(Call(), caller, request);
  }

  void Free() {
    const Caller caller = SomeCaller();
    core::FreeRequest request{.id = SomeRequest(), .unmapped = in_.Flag()};
    while (in_.Flag()) request.charges.push_back(in_.Recent(charges_));
    if (in_.Seldom()) request.undo = SomeRequest();
    broker.Free(Call(), caller, request);
  }

  void Minor() {
    const Caller caller = SomeCaller();
    const RequestId id = SomeRequest();
    const DeviceIndex device = SomeDevice();
    switch (in_.Below(12)) {
      case 0:
        return Note(broker.Detach(caller));
      case 1:
        return broker.Cancel(in_.Recent(calls_));
      case 2:
        return broker.TrimPool(Call(), caller, device);
      case 3: {
        const ChargeId reservation = in_.Recent(charges_);
        const Bytes by = in_.Size();
        return Note(broker.Shrink(caller, id, reservation, by,
                                  in_.Flag() ? std::optional(in_.Size()) : std::nullopt));
      }
      case 4:
        return holds_.push_back(broker.BeginHold(caller, id, device).value_or(ReuseHoldId{}));
      case 5:
        return Note(broker.EndHold(caller, id, in_.Recent(holds_)));
      case 6:
        return Note(broker.ReportFailure(
            caller, {id, in_.Recent(failures_), static_cast<FailureAction>(in_.Below(6))}));
      case 7:
        return Note(broker.SetOffer(caller, {in_.Flag(), in_.Flag()}));
      case 8:
        return Note(broker.AnswerPressure(caller, in_.Recent(asks_)));
      case 10:
        return broker.Reissue(Call(), caller, {in_.Recent(charges_), in_.Recent(charges_)});
      case 9:
        return Note(broker.GetUsage(caller, device).status());
      default:
        return Note(broker.DescribeWait(caller).status());
    }
  }

  std::optional<uint32_t> SomeOwner() {
    return in_.Seldom() ? std::optional(SomePeer().uid) : std::nullopt;
  }

  void Share() {
    const Caller caller = SomeCaller();
    switch (in_.Below(5)) {
      case 4:
        return Note(broker.HandBack(caller.process, in_.Recent(charges_),
                                    [](const core::Sealed&) { return absl::OkStatus(); }));
      case 0:
        return broker.OpenShared(
            Call(), caller,
            {SomeRequest(), SomeBuffer(), static_cast<core::SharedMode>(1 + in_.Below(3)),
             in_.Span(), SomeOwner()});
      case 1: {
        core::SealRequest seal{in_.Recent(uses_), in_.Recent(charges_), SomeDevice(), in_.Size()};
        seal.keep = in_.Flag();
        seal.is_public = in_.Flag();
        seal.evictable = in_.Flag();
        return Note(broker.SealShared(caller, seal).status());
      }
      case 2:
        return Note(broker.CloseShared(caller, {SomeRequest(), in_.Recent(uses_),
                                                in_.Seldom() ? SomeRequest() : RequestId{}}));
      default: {
        const core::Peer& actor = SomePeer();
        return Note(broker.RemoveShared(actor, {SomeBuffer(), SomeOwner()}));
      }
    }
  }

  void Operate() {
    const std::string domain = SomeDomain();
    switch (in_.Below(7)) {
      case 3:
        return Reload();
      case 0:
        return Note(broker.RemoveDomain(domain));
      case 1:
        return Note(broker.FreezeDomain(domain, in_.Flag()));
      case 2:
        return Note(broker.Explain(domain, std::nullopt).status());
      default:
        break;
    }
    core::DomainChange change{in_.MaybeSpec(), in_.MaybeSpec()};
    if (in_.Seldom()) change.priority = in_.Below(3);
    if (in_.Seldom()) change.kind = in_.OneOf({DomainKind::kCache, DomainKind::kQuery});
    if (in_.Seldom()) change.devices = std::vector<DeviceIndex>(in_.Below(2), 1);
    if (in_.Seldom()) change.users = std::vector<std::string>(in_.Below(2), "u1");
    if (in_.Seldom()) change.pool = static_cast<core::PoolPolicy>(1 + in_.Below(3));
    if (in_.Seldom()) change.max_cached_bytes = in_.Spec();
    if (in_.Seldom()) change.reclaim_at = in_.Spec();
    Note(broker.SetDomain(domain, change).status());
  }

  void Reload() {
    core::DesiredConfig config{.budgets = {std::min(in_.Size(), MiB(512)), MiB(256)}};
    if (in_.Seldom()) config.per_user = {in_.Spec(), in_.Spec(), 1};
    while (in_.Flag()) {
      core::DesiredDomain& domain = config.domains[SomeDomain()];
      domain = {{in_.MaybeSpec(), in_.MaybeSpec()}, in_.Seldom()};
    }
    Note(broker.Reconfigure(config));
    const uint32_t highest = in_.Below(2);
    broker.SetOperators([&](const core::Peer& peer) {
      return peer.listener_domain.empty() && peer.uid <= highest;
    });
  }

  void Device() {
    const DeviceIndex index = in_.Below(2);
    if (in_.Seldom()) devices[index].fail_next_create = absl::InternalError("a fault");
    if (in_.Seldom()) devices[index].fail_next_release = absl::InternalError("a fault");
    if (in_.Seldom()) {
      devices[0].outside.used = std::min(in_.Size(), devices[0].total);
      broker.OnSample(0, devices[0].outside, /*asked=*/false);
    }
    if (in_.Seldom()) {
      const bool fails = in_.Flag();
      broker.OnDeviceHealth(index, fails ? "it fails" : "", /*hangs=*/fails && in_.Flag());
    }
    if (in_.Flag()) return DrainDevices();
    StepDevice(index);
  }

  void Wait() { Advance(in_.Span()); }
  void Advance(Duration span) {
    const Instant until = Now() + span;
    for (int ticks = 0; StepClock(until); ++ticks) Require(ticks < 100'000, "timers move on");
  }

  void Process() {
    if (in_.Seldom()) {
      Require(JournalAgrees(), "the journal holds the core's state");
      return Restart(settings_);
    }
    const uint32_t slot = in_.Below(peers_.size());
    if (in_.Flag()) return broker.OnConnection(peers_[slot].process, in_.Flag());
    broker.OnDeath(peers_[slot].process);
    Spawn(slot);
  }

  Choices& in_;
  const core::Settings settings_;
  uint64_t spawned_ = 0;
  std::array<core::Peer, 4> peers_;  // The first is root's.
  std::set<core::CallId> open_;
  std::vector<core::CallId> calls_;
  std::vector<Caller> callers_;
  std::vector<std::string> attached_;
  std::vector<ChargeId> charges_;
  std::vector<SharedUseId> uses_;
  std::vector<ReuseHoldId> holds_;
  std::vector<AskId> asks_;
  std::vector<FailureId> failures_;
};

}  // namespace

void Try(std::string_view input) {
  Choices choices(input);
  Node node(ChooseSettings(choices), choices);
  while (!choices.done()) node.Step();
  node.Finish();
}

}  // namespace mb::fuzz
