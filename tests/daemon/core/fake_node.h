#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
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
  bool Append(const std::vector<core::Record>& changes) override;
  RewriteResult Rewrite(core::RecordSource state) override;

  // Kills the core, answers its open calls with Unavailable, and restores a new one from `journal`.
  // The devices lose all their memory but the shared buffers `with_descriptor`. `configure` may
  // make domains.
  void Restart(const Settings& settings, const std::set<ChargeId>& with_descriptor = {},
               const std::function<void()>& configure = nullptr);
  // Whether `journal` adds up to the core's present state.
  bool JournalAgrees() const;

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
  std::string journal;  // Empty until the first Restore or Restart.
  RewriteResult disk;   // What becomes of each write.
  Broker broker;
};

// Bytes that are equal exactly for equal states.
std::string Canonical(const JournalState& saved);

}  // namespace mb::core
