#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "daemon/core/broker.h"
#include "daemon/device/worker.h"
#include "daemon/state/domain_notes.h"
#include "membroker/v1/admin.pb.h"
#include "membroker/v1/broker.pb.h"
#include "proto/convert.h"

// Conversions between the protobuf messages of the wire API and the core's types.
namespace mb::server {

v1::Device ToWire(DeviceIndex index, const device::DeviceInfo& info, Bytes budget,
                  BackingPolicy policy);
v1::Domain ToWire(const core::DomainInfo& domain, const state::DomainNotes& notes);
v1::Refusal ToWire(const core::Refusal& refusal);
// `memory` is absent for a lazy segment.
v1::Segment ToWire(const core::GrantedCharge& charge,
                   const std::optional<device::SegmentHandle>& memory);
v1::Notice ToWire(const core::Notice& notice);
v1::SuspendResponse ToWire(const core::Suspended& suspended);

// Saturates, so that the largest number means for ever.
Duration FromMilliseconds(uint64_t count);

// `broker` resolves the names of devices.
absl::StatusOr<core::AttachRequest> FromWire(const v1::AttachRequest& wire,
                                             const core::Broker& broker);
absl::StatusOr<core::DomainChange> FromWire(const v1::DomainSettings& wire,
                                            const core::Broker& broker);
absl::StatusOr<core::SpillUpdate> FromWire(const v1::UpdateSpillRequest& wire,
                                           const core::Broker& broker);
core::Subject FromWire(const v1::Subject& wire);

}  // namespace mb::server
