#include "client/memory/address_space.h"

#include <sys/mman.h>

#include <cerrno>
#include <vector>

#include "client/connection/fork.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::memory {
namespace {

CUdeviceptr DeviceAddress(const std::byte* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}

// The other GPUs of this process that can reach the memory of `device`.
std::vector<CUdevice> PeersOf(const Driver& driver, CUdevice device) {
  std::vector<CUdevice> peers;
  int count = 0;
  driver.DeviceGetCount(&count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice other = 0;
    int reaches = 0;
    if (driver.DeviceGet(&other, ordinal) != CUDA_SUCCESS || other == device) continue;
    driver.DeviceCanAccessPeer(&reaches, other, device);
    if (reaches != 0) peers.push_back(other);
  }
  return peers;
}

class CudaAddressSpace final : public AddressSpace {
 public:
  CudaAddressSpace(const Driver& driver, CUdevice device, CUcontext context)
      : driver_(driver), device_(device), context_(context), peers_(PeersOf(driver, device)) {}

  absl::StatusOr<std::byte*> Reserve(Bytes size) override {
    const Scope scope(*this);
    CUdeviceptr base = 0;
    MB_RETURN_IF_ERROR(
        driver_.Check(driver_.MemAddressReserve(&base, size.count(), kSegmentUnit.count(), 0, 0),
                      "cuMemAddressReserve"));
    return reinterpret_cast<std::byte*>(base);
  }

  absl::Status Free(std::byte* base, Bytes size) override {
    const Scope scope(*this);
    return driver_.Check(driver_.MemAddressFree(DeviceAddress(base), size.count()),
                         "cuMemAddressFree");
  }

  absl::StatusOr<uint64_t> Import(int descriptor, Bytes /*size*/) override {
    const Scope scope(*this);
    CUmemGenericAllocationHandle handle = 0;
    MB_RETURN_IF_ERROR(
        driver_.Check(driver_.MemImport(&handle, reinterpret_cast<void*>(intptr_t{descriptor}),
                                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                      "cuMemImportFromShareableHandle"));
    return handle;
  }

  absl::Status Drop(const Chunk& chunk) override {
    const Scope scope(*this);
    return driver_.Check(driver_.MemRelease(chunk.handle), "cuMemRelease");
  }

  absl::Status Map(std::byte* at, std::span<const Chunk> run, Protection protection) override {
    if (run.empty()) return absl::OkStatus();
    const Scope scope(*this);
    const CUdeviceptr base = DeviceAddress(at);
    absl::Status status;
    size_t mapped = 0;
    for (const Chunk& chunk : run) {
      status = driver_.Check(driver_.MemMap(base + mapped, chunk.size.count(), 0, chunk.handle, 0),
                             "cuMemMap");
      if (!status.ok()) break;
      mapped += chunk.size.count();
    }
    if (status.ok()) status = SetAccess(base, mapped, protection);
    if (!status.ok() && mapped > 0) driver_.MemUnmap(base, mapped);
    return status;
  }

  absl::Status Protect(std::byte* at, Bytes size) override {
    const Scope scope(*this);
    return SetAccess(DeviceAddress(at), size.count(), Protection::kReadOnly);
  }

  absl::Status Unmap(std::byte* at, Bytes size) override {
    const Scope scope(*this);
    return driver_.Check(driver_.MemUnmap(DeviceAddress(at), size.count()), "cuMemUnmap");
  }

 private:
  struct Scope {
    explicit Scope(const CudaAddressSpace& space)
        : current(space.driver_, space.context_), relaxed(space.driver_) {}

    ScopedContext current;
    ScopedRelaxedCapture relaxed;
  };

  // cudaDeviceEnablePeerAccess has no effect on mapped memory, and the program may call it at any
  // time. So every peer gets access now. A peer that is lost or full must not fail the mapping.
  absl::Status SetAccess(CUdeviceptr base, size_t size, Protection protection) const {
    MB_RETURN_IF_ERROR(SetAccessOf(device_, base, size, protection));
    for (const CUdevice peer : peers_) SetAccessOf(peer, base, size, protection).IgnoreError();
    return absl::OkStatus();
  }

  absl::Status SetAccessOf(CUdevice device, CUdeviceptr base, size_t size,
                           Protection protection) const {
    CUmemAccessDesc rights{};
    rights.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    rights.location.id = device;
    rights.flags = protection == Protection::kReadOnly ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                       : CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return driver_.Check(driver_.MemSetAccess(base, size, &rights, 1), "cuMemSetAccess");
  }

  const Driver& driver_;
  CUdevice device_;
  CUcontext context_;
  const std::vector<CUdevice> peers_;
};

absl::Status MappingError(int error, const std::string& action) {
  if (error != ENOMEM) return ErrnoError(error, action);
  // Not a refusal: giving memory back to the daemon would not help.
  return absl::FailedPreconditionError(
      action +
      ": this process has no addresses or mappings left; raise ulimit -v or "
      "vm.max_map_count");
}

// A chunk's handle is a first mapping of it, which is never touched. Mapping the chunk duplicates
// that one, so no descriptor has to stay open.
class HostAddressSpace final : public AddressSpace {
 public:
  absl::StatusOr<std::byte*> Reserve(Bytes size) override {
    const size_t unit = kSegmentUnit.count();
    std::byte* start = Blank(nullptr, size + kSegmentUnit, 0);
    if (start == MAP_FAILED) return MappingError(errno, "cannot reserve " + FormatBytes(size));
    const size_t lead = (unit - reinterpret_cast<uintptr_t>(start) % unit) % unit;
    if (lead > 0) munmap(start, lead);
    munmap(start + lead + size.count(), unit - lead);
    return start + lead;
  }

  absl::Status Free(std::byte* base, Bytes size) override { return UnmapHostSegment(base, size); }

  absl::StatusOr<uint64_t> Import(int descriptor, Bytes size) override {
    MB_ASSIGN_OR_RETURN(std::byte * first,
                        MapHostSegment(descriptor, size, Protection::kReadWrite));
    return reinterpret_cast<uint64_t>(first);
  }

  absl::Status Drop(const Chunk& chunk) override {
    return UnmapHostSegment(reinterpret_cast<std::byte*>(chunk.handle), chunk.size);
  }

  absl::Status Map(std::byte* at, std::span<const Chunk> run, Protection protection) override {
    Bytes covered;
    bool done = true;
    for (auto chunk = run.begin(); done && chunk != run.end(); covered += chunk++->size) {
      done = mremap(reinterpret_cast<void*>(chunk->handle), 0, chunk->size.count(),
                    MREMAP_MAYMOVE | MREMAP_FIXED, at + covered.count()) != MAP_FAILED;
    }
    if (done &&
        (protection == Protection::kReadWrite || mprotect(at, covered.count(), PROT_READ) == 0)) {
      return absl::OkStatus();
    }
    const int error = errno;
    Unmap(at, covered).IgnoreError();
    return MappingError(error, "cannot map " + FormatBytes(covered));
  }

  absl::Status Protect(std::byte* at, Bytes size) override {
    if (mprotect(at, size.count(), PROT_READ) == 0) return absl::OkStatus();
    return MappingError(errno, "cannot protect " + FormatBytes(size));
  }

  absl::Status Unmap(std::byte* at, Bytes size) override {
    if (Blank(at, size, MAP_FIXED) != MAP_FAILED) return absl::OkStatus();
    return MappingError(errno, "cannot unmap " + FormatBytes(size));
  }

 private:
  static std::byte* Blank(std::byte* at, Bytes size, int flags) {
    return static_cast<std::byte*>(mmap(
        at, size.count(), PROT_NONE, flags | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  }
};

}  // namespace

std::unique_ptr<AddressSpace> AddressSpace::ForCuda(const Driver& driver, CUdevice device,
                                                    CUcontext context) {
  return std::make_unique<CudaAddressSpace>(driver, device, context);
}

std::unique_ptr<AddressSpace> AddressSpace::ForHost() {
  return std::make_unique<HostAddressSpace>();
}

absl::StatusOr<std::byte*> MapHostSegment(int descriptor, Bytes size, Protection protection) {
  const auto no_fork = connection::HoldOffFork();
  const int flags = protection == Protection::kReadOnly ? PROT_READ : PROT_READ | PROT_WRITE;
  void* base = mmap(nullptr, size.count(), flags, MAP_SHARED, descriptor, 0);
  if (base != MAP_FAILED && madvise(base, size.count(), MADV_DONTFORK) == 0) {
    return static_cast<std::byte*>(base);
  }
  const int error = errno;
  if (base != MAP_FAILED) munmap(base, size.count());
  return MappingError(error, "cannot map a segment of " + FormatBytes(size));
}

absl::Status UnmapHostSegment(std::byte* base, Bytes size) {
  if (munmap(base, size.count()) == 0) return absl::OkStatus();
  return MappingError(errno, "cannot unmap " + FormatBytes(size));
}

}  // namespace mb::memory
