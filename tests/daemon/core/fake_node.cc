#include "tests/daemon/core/fake_node.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>

#include "daemon/core/model/journal_state.h"
#include "daemon/state/journal_format.h"
#include "daemon/state/record_codec.h"

namespace mb::core {
namespace {

JournalState Replay(const std::string& journal) {
  if (journal.empty()) return {};
  return state::DecodeJournal(journal + std::string(state::kJournalTail, '\0')).value().saved;
}

}  // namespace

std::string Canonical(const JournalState& saved) {
  std::string bytes;
  const auto add = [&](const Record& record) { state::EncodeRecord(record, bytes); };
  const auto add_all = [&](const auto& records) {
    for (const auto& [key, record] : records) add(record);
  };
  add(saved.devices);
  add(saved.counters);
  add_all(saved.domains);
  for (const auto& [name, generation] : saved.generations) add(DomainEnd{name, generation});
  add_all(saved.processes);
  for (const auto& [id, client] : saved.clients) {
    add(client.record);
    add_all(client.charges);
    add_all(client.holds);
    add_all(client.uses);
    client.receipts.ForEach([&](RequestId request, const Receipt& receipt) {
      add(ReceiptRecord{{}, request, receipt});
    });
  }
  for (const auto& [key, buffer] : saved.buffers) {
    add(buffer.record);
    add(buffer.seal);
  }
  return bytes;
}

FakeNode::FakeNode(const Settings& settings) : broker(settings, *this, *this) {
  for (const DeviceSpec& spec : settings.devices) devices.push_back({.total = spec.total});
}

void FakeNode::Create(DeviceIndex device, OrderId order, const std::vector<NewSegment>& segments,
                      Backing backing) {
  devices[device].orders.push_back({order, segments, backing});
}

void FakeNode::Release(DeviceIndex device, ChargeId key) {
  devices[device].orders.push_back({.segments = {{key}}});
}

bool FakeNode::Append(const std::vector<core::Record>& changes) {
  constexpr size_t kRoom = 64 << 10;
  const size_t before = journal.size();
  if (disk.written) state::EncodeFrame(changes, journal);
  return disk.written && before / kRoom == journal.size() / kRoom;
}

RewriteResult FakeNode::Rewrite(core::RecordSource state) {
  if (disk.written) journal = state::EncodeHead("", state);
  return disk;
}

void FakeNode::Restart(const Settings& settings, const std::set<ChargeId>& with_descriptor,
                       const std::function<void()>& configure) {
  JournalState saved = Replay(journal);
  broker.Shutdown();
  std::vector<FakeDevice> before = std::exchange(devices, {});
  for (const DeviceSpec& spec : settings.devices) devices.push_back({.total = spec.total});
  for (size_t index = 0; index < std::min(before.size(), devices.size()); ++index) {
    for (const auto& [key, size] : before[index].memory) {
      if (!with_descriptor.contains(key)) continue;
      devices[index].memory.emplace(key, size);
      devices[index].backed += size;
    }
  }
  std::destroy_at(&broker);
  std::construct_at(&broker, settings, *this, *this);
  if (configure) configure();
  const absl::Status restored = broker.Restore(std::move(saved), with_descriptor);
  if (!restored.ok()) throw std::logic_error(restored.ToString());
}

bool FakeNode::JournalAgrees() const {
  JournalState present;
  broker.DumpState([&](const core::Record& record) { present.Apply(record); });
  return Canonical(Replay(journal)) == Canonical(present);
}

bool FakeNode::StepDevice(DeviceIndex index) {
  FakeDevice& device = devices[index];
  if (device.orders.empty()) {
    if (!std::exchange(device.sample_wanted, false)) return false;
    broker.OnSample(index, device.outside, true);
    return true;
  }
  const FakeDevice::Order order = std::move(device.orders.front());
  device.orders.pop_front();
  device.calls += order.segments.size();
  absl::Status result;
  if (Raw(order.id) == 0) {
    if (const auto node = device.memory.extract(order.segments.front().key); !node.empty()) {
      device.backings.erase(node.key());
      result = std::exchange(device.fail_next_release, absl::OkStatus());
      if (result.ok()) device.backed -= node.mapped();
    }
    broker.OnReleased(order.segments.front().key, result);
    return true;
  }
  Bytes size;
  for (const NewSegment& segment : order.segments) size += segment.size;
  if (!size.zero()) result = std::exchange(device.fail_next_create, absl::OkStatus());
  if (!size.zero() && device.backed + device.outside.used + size > device.total) {
    result = absl::ResourceExhaustedError("the fake device is full");
  }
  if (result.ok()) {
    for (const auto& [key, each] : order.segments) {
      device.memory.emplace(key, each);
      device.backings.emplace(key, order.backing);
    }
    device.backed += size;
  }
  broker.OnCreated(order.id, result);
  return true;
}

void FakeNode::DrainDevices() {
  for (bool busy = true; busy;) {
    busy = false;
    for (DeviceIndex index = 0; index < devices.size(); ++index) busy |= StepDevice(index);
  }
}

bool FakeNode::StepClock(Instant time) {
  const Instant tick = broker.NextTick();
  now_ = std::max(now_, std::min(time, tick));
  if (tick > time) return false;
  broker.OnTick();
  return true;
}

}  // namespace mb::core
