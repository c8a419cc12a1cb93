#pragma once

#include <atomic>
#include <cstdint>

#include "common/base/bytes.h"

namespace mb::heap {

// Rations a process's virtual addresses among its heaps. A heap reserves more addresses than it
// needs, so that it can grow in place; this budget keeps those spare addresses from crowding out
// the program's own mappings. It only advises: a heap may always reserve what it needs.
// Threads: any.
class AddressBudget {
 public:
  static AddressBudget& OfProcess();
  // RLIMIT_AS, which may be unlimited.
  static Bytes ProcessLimit();

  // How large a heap's next address range may be when the heap needs less than that, in a process
  // that may use `limit` bytes of addresses.
  Bytes NextRangeAllowance(Bytes limit) const;

  // Heaps report each address range that they reserve or give up.
  void Reserved(Bytes size) { reserved_ += size.count(); }
  void Unreserved(Bytes size) { reserved_ -= size.count(); }

 private:
  std::atomic<uint64_t> reserved_ = 0;
};

}  // namespace mb::heap
