// SimulateBursts: clients that grow to their peaks and free everything, over and over.

#include <algorithm>
#include <deque>
#include <queue>
#include <utility>

#include "tests/daemon/core/random.h"
#include "tests/simulation/checked_node.h"

namespace mb::core {
namespace {

using std::chrono::milliseconds;

constexpr uint64_t kBudgetUnits = 4096;  // Of one segment unit each.
constexpr int kBurstsEach = 4;
constexpr uint64_t kLongestDipMs = 500;

Bytes Units(uint64_t count) { return kSegmentUnit * count; }

// Each client grows in pieces to at most its peak on every device, pausing at any point, and then
// frees it all. Some keep what they free in a cache, which they give back only when asked. In some
// runs with one device its capacity dips for moments, as when a sample is off.
class Bursts final : public CheckedNode {
 public:
  Bursts(Random& random, const Settings& settings, bool declare)
      : CheckedNode(settings),
        random_(random),
        declare_(declare),
        dips_(declare && devices.size() == 1 && random.OneIn(3)) {}

  Outcome Run() {
    const uint64_t team_max = random_.Between(kBudgetUnits / 2, kBudgetUnits);
    broker.SetDomain("team", {.max = SizeSpec(Units(team_max))}).IgnoreError();
    for (uint64_t left = 4 * kBudgetUnits; left > 0 && outcome_.violation.empty();) {
      const bool in_team = random_.OneIn(3);
      const uint64_t most = (in_team ? team_max : kBudgetUnits) * 3 / 4;
      const uint64_t peak = std::min(left, random_.Between(16, random_.OneIn(2) ? most : most / 4));
      left -= peak;
      Join(in_team ? "team" : "default", peak);
    }
    outcome_.most_clients = clients_.size();
    for (size_t index = 0; index < clients_.size(); ++index) Pause(index);
    while (finished_ < clients_.size() && Check()) Step();
    return Finish();
  }

  void Notify(ClientId client, const Notice& notice) override {
    const size_t index =
        std::find_if(clients_.begin(), clients_.end(),
                     [&](const BurstyClient& t) { return t.caller.client == client; }) -
        clients_.begin();
    if (const auto* pressure = std::get_if<Pressure>(&notice)) {
      clients_[index].owes[pressure->device] = true;
      asks_.emplace_back(index, pressure->ask);
    } else {
      clients_[index].owes[std::get<Relief>(notice).device] = false;
    }
  }

 private:
  struct BurstyClient {
    Caller caller;
    DomainId domain{};
    uint64_t peak = 0;
    bool caches = false;
    int bursts = 0;
    std::vector<uint64_t> needs;  // By device, for the burst under way.
    std::vector<bool> owes;       // By device.
    std::vector<ChargeId> charges;
    bool idle = true;  // Its charges are only a cache.
  };

  void Join(const std::string& domain, uint64_t peak) {
    const auto number = static_cast<uint32_t>(clients_.size() + 1);
    AttachRequest request{.domain = domain};
    if (random_.OneIn(2)) {
      request.job = {.min = SizeSpec(Units(std::min(peak, random_.Below(8)))),
                     .priority = static_cast<int32_t>(random_.Below(2)),
                     // A peak that binds late gives no protection across devices.
                     .bind_on_use = devices.size() == 1 && !dips_ && random_.OneIn(2)};
    }
    if (declare_) (request.job ? request.job->peak : request.peak) = SizeSpec(Units(peak));
    // Only an operator may give a job a priority above its parent's.
    const absl::StatusOr<Attachment> attached =
        broker.Attach({.process = ProcessId{number}, .pid = number, .admin = true}, request);
    if (!attached.ok()) return Fail(std::string(attached.status().message()));
    clients_.push_back({.caller = {ProcessId{number}, attached->client},
                        .domain = attached->domain_id,
                        .peak = peak,
                        .caches = random_.OneIn(3),
                        .owes = std::vector<bool>(devices.size())});
    broker.SetOffer(clients_.back().caller, {.idle = clients_.back().caches}).IgnoreError();
  }

  void Step() {
    if (!asks_.empty()) {
      const auto [index, ask] = asks_.front();
      if (clients_[index].idle && !clients_[index].charges.empty()) return FreeAll(index);
      asks_.pop_front();
      return broker.AnswerPressure(clients_[index].caller, ask).IgnoreError();
    }
    for (DeviceIndex device = 0; device < devices.size(); ++device) {
      if (StepDevice(device)) return;
    }
    if (dips_ && dip_ends_ == kNever && Now() >= next_dip_ && random_.OneIn(4)) {
      dip_ends_ = Now() + milliseconds(random_.Below(kLongestDipMs));
      return broker.OnSample(0, DeviceSample{Units(random_.Below(kBudgetUnits / 5))}, false);
    }
    const Instant next = std::min(dip_ends_, wakes_.empty() ? kNever : wakes_.top().first);
    if (next == kNever && broker.NextTick() == kNever) return Fail("everybody waits for ever");
    if (StepClock(next)) return;
    if (next == dip_ends_) {
      dip_ends_ = kNever;
      // Dips that ran together for a second would be a real deadlock.
      next_dip_ = Now() + 2 * broker.timing().deadlock_check;
      return broker.OnSample(0, DeviceSample{}, false);
    }
    const size_t index = wakes_.top().second;
    wakes_.pop();
    Act(index);
  }

  void Act(size_t index) {
    BurstyClient& bursty = clients_[index];
    if (bursty.idle) {
      if (!bursty.charges.empty()) {
        FreeAll(index);
        Check();
      }
      if (bursty.bursts++ == kBurstsEach) {
        ++finished_;
        return broker.OnDeath(bursty.caller.process);
      }
      bursty.idle = false;
      bursty.needs.resize(devices.size());
      for (uint64_t& need : bursty.needs) {
        need = random_.OneIn(2) ? bursty.peak : random_.Between(1, bursty.peak);
      }
    }
    auto device = static_cast<DeviceIndex>(random_.Below(devices.size()));
    if (bursty.needs[device] == 0) device = (device + 1) % devices.size();
    if (uint64_t& need = bursty.needs[device]; need > 0) {
      const uint64_t piece = std::min(need, random_.Between(1, bursty.peak / 2 + 1));
      need -= piece;
      const ChargeRequest request{
          .kind = random_.OneIn(2) ? ChargeKind::kSegment : ChargeKind::kReservation,
          .device = device,
          .size = Units(piece),
          .wait = std::chrono::hours(24)};
      return broker.Charge(Open({index, bursty.domain, 0, request}), bursty.caller, request);
    }
    bursty.idle = true;
    if (!bursty.caches || std::count(bursty.owes.begin(), bursty.owes.end(), true) > 0) {
      FreeAll(index);
    }
    Pause(index);
  }

  void FreeAll(size_t index) {
    BurstyClient& bursty = clients_[index];
    broker.Free(Open({index}), bursty.caller,
                {.charges = std::exchange(bursty.charges, {}), .unmapped = true});
  }

  // A client that caches ends its burst and rests without a change that the daemon could see, so
  // those two pauses together stay under the stall time. So do a pause and a dip.
  void Pause(size_t index) {
    const uint64_t most = (clients_[index].caches ? 4990 : 9990) - (dips_ ? kLongestDipMs : 0);
    wakes_.emplace(Now() + milliseconds(random_.Below(random_.OneIn(4) ? most : 200)), index);
  }

  void OnAnswer(const OpenCall& call, const Answer& answer) override {
    if (const auto* refusal = std::get_if<Refusal>(&answer)) {
      // A deadlock that goes unnoticed ends as another refusal, at the deadline.
      if (declare_ || refusal->failure.reason != FailureReason::kDeadlock) Fail(refusal->message);
      clients_[call.actor].needs.assign(devices.size(), 0);
      Pause(call.actor);
    }
    if (const auto* status = std::get_if<absl::Status>(&answer)) Fail(status->ToString());
    if (const auto* grant = std::get_if<Grant>(&answer)) {
      clients_[call.actor].charges.push_back(grant->charges.front().id);
      Pause(call.actor);
    }
  }

  using Wake = std::pair<Instant, size_t>;

  Random& random_;
  const bool declare_;
  const bool dips_;
  Instant dip_ends_ = kNever;
  Instant next_dip_{};
  std::vector<BurstyClient> clients_;
  std::priority_queue<Wake, std::vector<Wake>, std::greater<>> wakes_;
  std::deque<std::pair<size_t, AskId>> asks_;
  size_t finished_ = 0;
};

}  // namespace

Outcome SimulateBursts(uint64_t seed, bool declare) {
  Random random(seed);
  Settings settings;
  settings.devices.resize(random.OneIn(4) ? 2 : 1, {"", Units(kBudgetUnits), Units(kBudgetUnits)});
  return Bursts(random, settings, declare).Run();
}

}  // namespace mb::core
