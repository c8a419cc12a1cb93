#include "daemon/core/model/core_state.h"

namespace mb::core {

CoreState::CoreState(Settings initial, const Clock& time, Effects& out)
    : settings(std::move(initial)),
      clock(time),
      effects(out),
      now(time.Now()),
      next_id(std::max<uint64_t>(settings.first_id, 1)),
      devices(settings.devices.size()) {
  for (size_t index = 0; index < devices.size(); ++index) {
    Device& device = devices[index];
    device.spec = settings.devices[index];
    ledger.OpenDevice(device.account, device.spec.total, device.spec.budget, device.spec.context);
  }
}

void CoreState::Reply(CallId call, Answer answer) {
  if (std::holds_alternative<absl::Status>(answer) || std::holds_alternative<Refusal>(answer)) {
    return effects.Reply(call, std::move(answer));
  }
  answers.emplace_back(call, std::move(answer));
}

void CoreState::KeepReceipt(Client& client, RequestId id, const Receipt& receipt) {
  if (Raw(id) == 0) return;
  client.receipts.Keep(id, receipt);
  changes.receipts.push_back({client.id, id, receipt});
}

void SetOrigin(CoreState& state, ClientDeviceState& client_device, Charge& segment,
               MemoryOrigin origin) {
  Device& device = state.devices[client_device.device];
  for (Bytes* sum : {&client_device.inherited, &device.inherited}) {
    if (segment.origin == MemoryOrigin::kInherited) *sum -= segment.size;
    if (origin == MemoryOrigin::kInherited) *sum += segment.size;
  }
  segment.origin = origin;
}

}  // namespace mb::core
