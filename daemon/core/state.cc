#include "daemon/core/state.h"

namespace mb::core {

World::World(Settings initial, const Clock& time, Effects& out)
    : settings(std::move(initial)),
      clock(time),
      effects(out),
      now(time.Now()),
      next_id(std::max<uint64_t>(settings.first_id, 1)),
      devices(settings.devices.size()) {
  for (size_t index = 0; index < devices.size(); ++index) {
    Device& device = devices[index];
    device.spec = settings.devices[index];
    device.account.max = device.account.held_max = Bytes();
    device.account.budget = device.spec.budget;
    device.account.context = device.spec.context;
    ledger.SetUsable(device.account, device.spec.total);
  }
}

void World::Reply(CallId call, Answer answer) {
  if (std::holds_alternative<absl::Status>(answer) || std::holds_alternative<Refusal>(answer)) {
    return effects.Reply(call, std::move(answer));
  }
  answers.emplace_back(call, std::move(answer));
}

void World::KeepReceipt(Client& client, RequestId id, const Receipt& receipt) {
  if (Raw(id) == 0) return;
  client.receipts.Keep(id, receipt);
  changes.receipts.push_back({client.id, id, receipt});
}

void SetOrigin(World& world, Stake& stake, Charge& segment, Origin origin) {
  Device& device = world.devices[stake.device];
  for (Bytes* sum : {&stake.inherited, &device.inherited}) {
    if (segment.origin == Origin::kInherited) *sum -= segment.size;
    if (origin == Origin::kInherited) *sum += segment.size;
  }
  segment.origin = origin;
}

}  // namespace mb::core
