#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "daemon/core/broker.h"

namespace mb::core {

// A device that works through the core's orders one at a time, when it is told to.
struct FakeDevice {
  struct Order {
    OrderId id{};  // Zero for a release.
    std::vector<NewSegment> segments;
    Backing backing = Backing::kIpc;
  };

  Bytes total;
  std::deque<Order> orders;
  std::map<ChargeId, Bytes> memory;
  std::map<ChargeId, Backing> backings;  // Of `memory`.
  Bytes backed;                          // The sum of `memory`, and what it failed to release.
  DeviceSample outside;                  // What others use, and what a sample reports.
  bool sample_wanted = false;
  uint64_t calls = 0;  // Segments created and released.
  absl::Status fail_next_create;
  absl::Status fail_next_release;
};

// The real core with a fake clock and fake devices. A subclass takes its answers and notices.
class FakeNode : public Clock, public Effects {
 public:
  explicit FakeNode(const Settings& settings);

  Instant Now() const override { return now_; }
  uint64_t WallNanos() const override { return Duration(now_.time_since_epoch()).count(); }

  void Create(DeviceIndex device, OrderId order, const std::vector<NewSegment>& segments,
              Backing backing) override;
  void Release(DeviceIndex device, ChargeId key) override;
  void Sample(DeviceIndex device) override { devices[device].sample_wanted = true; }

  // Carries out the device's next order or sample. Returns false if it had none.
  bool StepDevice(DeviceIndex index);
  void DrainDevices();
  // Moves the clock towards `time`, as far as the next tick, which it runs. Returns whether it did.
  bool StepClock(Instant time);

  CallId NextCall() { return CallId{++calls_}; }

 private:
  Instant now_{std::chrono::hours(1)};
  uint64_t calls_ = 0;

 public:
  std::vector<FakeDevice> devices;
  Broker broker;
};

}  // namespace mb::core
