// Arrays in host memory for an Arena's nodes and hash table, with huge pages when they are large.

#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>
#include <type_traits>

namespace mb::heap {

struct FreeHostArray {
  void operator()(void* memory) const { std::free(memory); }
};
template <typename T>
using HostArray = std::unique_ptr<T[], FreeHostArray>;

// `count` is a power of two. A large array asks for huge pages: with a million live blocks, misses
// in the TLB would otherwise cost more than the allocation itself.
template <typename T>
HostArray<T> MakeHostArray(size_t count) {
  static_assert(std::is_trivially_destructible_v<T>);
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t bytes =
      count * sizeof(T);  // NOLINT(bugprone-sizeof-expression): T may be a pointer.
  void* memory = std::aligned_alloc(bytes >= kHugePage ? kHugePage : alignof(T), bytes);
  if (memory == nullptr) throw std::bad_alloc();
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
  std::uninitialized_value_construct_n(static_cast<T*>(memory), count);
  return HostArray<T>(static_cast<T*>(memory));
}

}  // namespace mb::heap
