#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/base/ids.h"
#include "common/cuda/driver.h"

// Maps the daemon's segments of memory at virtual addresses that this process chooses.
namespace mb::memory {

enum class Protection { kReadWrite, kReadOnly };

// A segment that this process has imported, and can map anywhere without the daemon. It keeps its
// memory alive until it is dropped, and takes no descriptor.
struct Chunk {
  ChargeId id{};
  Bytes size;
  uint64_t handle = 0;  // The address space's own name for it.
};

// Virtual memory management on one device: it reserves address ranges, and maps imported chunks
// into them. It uses CUDA's cuMemMap family on a GPU, and mmap on the host backend. Addresses and
// sizes are multiples of 2 MiB.
// Threads: any. No call changes the caller's current context, or disturbs a graph capture.
class AddressSpace {
 public:
  // `context` must outlive the result.
  static std::unique_ptr<AddressSpace> ForCuda(const Driver& driver, CUdevice device,
                                               CUcontext context);
  // No forked child inherits what this maps.
  static std::unique_ptr<AddressSpace> ForHost();

  virtual ~AddressSpace() = default;

  // Addresses without memory. Free takes a whole range, with nothing mapped in it.
  virtual absl::StatusOr<std::byte*> Reserve(Bytes size) = 0;
  virtual absl::Status Free(std::byte* base, Bytes size) = 0;

  // Returns a chunk's handle. The caller closes `descriptor`.
  virtual absl::StatusOr<uint64_t> Import(int descriptor, Bytes size) = 0;
  // The memory goes once its mapping, if any, has gone too.
  virtual absl::Status Drop(const Chunk& chunk) = 0;

  // Maps `run` back to back from `at`, within one range and over nothing. It sets access once for
  // the run. After an error, none of it is mapped.
  virtual absl::Status Map(std::byte* at, std::span<const Chunk> run, Protection protection) = 0;
  // Makes whole mapped chunks read-only, or a segment that Mapper mapped from a descriptor.
  virtual absl::Status Protect(std::byte* at, Bytes size) = 0;
  // Unmaps whole chunks that lie back to back, however they were mapped. Their data stays. This
  // waits for no kernel, so the caller must know that the work on them has finished.
  virtual absl::Status Unmap(std::byte* at, Bytes size) = 0;
};

// Maps a segment of the host backend wherever there is room. No forked child inherits it.
absl::StatusOr<std::byte*> MapHostSegment(int descriptor, Bytes size, Protection protection);
absl::Status UnmapHostSegment(std::byte* base, Bytes size);

}  // namespace mb::memory
