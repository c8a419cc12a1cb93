#include "client/heap/addresses/address_budget.h"

#include <sys/resource.h>

#include <algorithm>

namespace mb::heap {
namespace {

// An eighth of the addresses that Linux gives a process on x86-64.
constexpr Bytes kLargestBudget = GiB(16384);
// Ranges shrink as the budget runs out, so that late heaps still get some of it.
constexpr uint64_t kAllowanceDivisor = 16;

}  // namespace

AddressBudget& AddressBudget::OfProcess() {
  static AddressBudget budget;
  return budget;
}

Bytes AddressBudget::ProcessLimit() {
  rlimit limit{};
  const bool limited = getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return limited ? Bytes(limit.rlim_cur) : Bytes::Unlimited();
}

Bytes AddressBudget::NextRangeAllowance(Bytes limit) const {
  const Bytes left = std::min(kLargestBudget, Bytes(limit.count() / 4)) - Bytes(reserved_);
  return Bytes(left.count() / kAllowanceDivisor);
}

}  // namespace mb::heap
