#pragma once

#include <atomic>
#include <cstdint>

#include "common/base/bytes.h"

namespace mb::heap {

// Shares out addresses among heaps, so that their spare ones leave the program enough of its own.
// It only advises: a heap may always reserve what it needs. Threads: any.
class AddressBudget {
 public:
  static AddressBudget& OfProcess();
  // RLIMIT_AS, which may be unlimited.
  static Bytes ProcessLimit();

  // What the next range may take beyond its needs, in a process with `limit` bytes of addresses.
  Bytes Share(Bytes limit) const;

  void Reserved(Bytes size) { reserved_ += size.count(); }
  void Unreserved(Bytes size) { reserved_ -= size.count(); }

 private:
  std::atomic<uint64_t> reserved_ = 0;
};

}  // namespace mb::heap
