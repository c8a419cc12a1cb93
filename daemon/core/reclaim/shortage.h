#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/ids.h"
#include "daemon/core/ledger/account.h"

// How the wait queue tells reclaim what memory its waiters lack.
namespace mb::core {

// The memory that waiters lack under one limit: a domain's cap, or the device's capacity.
struct LimitShortfall {
  Account* limit = nullptr;
  Bytes total;  // What all of those waiters lack together.
  // The part of `total` that keeps requests from fitting. The rest would only make room for a
  // declared peak, which is no reason to ask for memory that is in use.
  Bytes urgent;
  // The smallest amount that would let one waiter go on. Unlimited if the ledger has room for all
  // of them, and only the driver has refused.
  Bytes least = Bytes::Unlimited();
};

// All that the waiters on one device lack, as one pass of its wait queue found it.
struct Shortage {
  DeviceIndex device = 0;
  const std::vector<LimitShortfall>& shortfalls;  // Empty once the shortage is over.
  // Some waiter fits in the ledger, but the driver had no memory for it.
  bool driver_is_full = false;
  // The bytes requested by those waiters at or below an account that lack memory.
  absl::FunctionRef<Bytes(const Account&)> wanted_within;
};

}  // namespace mb::core
