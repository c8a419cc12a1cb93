#include "client/preload/agent/memory/host_copy.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace mb::preload {

HostCopy HostCopy::Allocate(Bytes size) {
  // Huge pages are much quicker to touch and to register, and must be aligned.
  const size_t padded = (size + kSegmentUnit).count();
  void* range = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) return {};
  const Bytes start(reinterpret_cast<uintptr_t>(range));
  const size_t before = (RoundUp(start, kSegmentUnit) - start).count();
  HostCopy copy;
  copy.data_ = static_cast<std::byte*>(range) + before;
  copy.size_ = size;
  if (before != 0) munmap(range, before);
  munmap(copy.data_ + size.count(), padded - before - size.count());
  madvise(copy.data_, size.count(), MADV_HUGEPAGE);
  if (madvise(copy.data_, size.count(), MADV_DONTFORK) != 0) return {};
  madvise(copy.data_, size.count(), MADV_DONTDUMP);
  const size_t page = getpagesize();
  for (size_t at = 0; at < size.count(); at += page) {
    *static_cast<volatile std::byte*>(copy.data_ + at) = std::byte();
  }
  return copy;
}

HostCopy& HostCopy::operator=(HostCopy&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(registered_in, other.registered_in);
  return *this;
}

HostCopy::~HostCopy() {
  if (data_ != nullptr) munmap(data_, size_.count());
}

}  // namespace mb::preload
