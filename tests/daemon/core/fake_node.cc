#include "tests/daemon/core/fake_node.h"

#include <algorithm>
#include <utility>

namespace mb::core {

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
