#pragma once

#include "common/base/size_spec.h"
#include "common/events/event.h"
#include "membroker/v1/events.pb.h"
#include "membroker/v1/usage.pb.h"

// Conversions between wire messages and the types of common/. They keep absent fields absent and
// unknown enum values as they are.
namespace mb {

namespace v1 = ::membroker::v1;

v1::FailureInfo ToWire(const FailureInfo& failure);
v1::Event ToWire(const Event& event);
v1::Size ToWire(const SizeSpec& size);

FailureInfo FromWire(const v1::FailureInfo& wire);
Event FromWire(const v1::Event& wire);
SizeSpec FromWire(const v1::Size& wire);

}  // namespace mb
