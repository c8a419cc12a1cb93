#pragma once

#include <memory>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/device/sampler.h"
#include "daemon/device/worker.h"
#include "daemon/server/event_loop.h"
#include "membroker/v1/usage.pb.h"

namespace mb::server {

// The running devices: it carries the core's orders to their threads, and the results back.
// Ownership: owns the devices; borrows the loop and the core.
// Threads: the loop's, on which no driver call runs once Start() has returned.
class DeviceSet {
 public:
  DeviceSet(EventLoop& loop, core::Broker& broker) : loop_(loop), broker_(broker) {}

  // Adds the next device, and gives the core a first reading of it.
  absl::Status Start(std::unique_ptr<device::Device> device, Bytes budget, Backing usual);

  size_t size() const { return running_.size(); }
  const membroker::v1::Device& description(DeviceIndex device) const {
    return running_[device]->description;
  }

  void SetBudget(DeviceIndex device, Bytes budget) {
    running_[device]->description.set_budget_bytes(budget.count());
  }

  // As in core::Effects.
  void Create(DeviceIndex device, core::OrderId order,
              const std::vector<core::NewSegment>& segments, Backing backing);
  void Release(DeviceIndex device, ChargeId key);
  void Sample(DeviceIndex device);

  // A client was asked for memory, so a release and a creation are about to follow.
  void ExpectHandover(DeviceIndex device);

  // How a client reaches the memory under `key`, on whichever device that is.
  std::optional<device::Access> Find(ChargeId key) const;
  // Gives `done` a descriptor of that memory, at once or later. NotFound if it can have none.
  void Export(ChargeId key, const std::function<void(absl::StatusOr<device::Descriptor>)>& done);

 private:
  struct Running {
    explicit Running(std::unique_ptr<device::Device> started) : device(std::move(started)) {}

    std::unique_ptr<device::Device> device;
    device::Worker worker{*device};
    std::optional<device::Sampler> sampler;
    membroker::v1::Device description;
    bool unreadable = false;
  };

  void OnSample(DeviceIndex device, const absl::StatusOr<core::DeviceSample>& sample, bool asked);

  EventLoop& loop_;
  core::Broker& broker_;
  std::vector<std::unique_ptr<Running>> running_;
};

}  // namespace mb::server
