#pragma once

#include "daemon/core/broker.h"
#include "membroker/v1/admin.pb.h"
#include "proto/convert.h"

namespace mb::core {

// Broker::FillStatus as an expression.
inline v1::GetStatusResponse StatusOf(const Broker& broker) {
  v1::GetStatusResponse status;
  broker.FillStatus(status);
  return status;
}

}  // namespace mb::core
