#include "client/memory/mapper.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/connection/fork.h"
#include "client/stream/process_lifetime.h"
#include "common/base/backing.h"
#include "common/base/status_macros.h"
#include "common/cuda/driver.h"

namespace mb::memory {
namespace {

// The stream_backend owns the context, because its fences may outlive the mapper.
std::shared_ptr<stream::StreamBackend> OwningStreamBackend(const Driver& driver, CUdevice device,
                                                           CUcontext context) {
  const auto release = [&driver, device](void* /*context*/) {
    if (!stream::ExitGuard::Exiting()) driver.PrimaryCtxRelease(device);
  };
  return stream::StreamBackend::ForCuda(driver, context, std::shared_ptr<void>(context, release));
}

class CudaMapper final : public Mapper {
 public:
  CudaMapper(std::shared_ptr<connection::Connection> connection, const Driver& driver,
             CUdevice device, CUcontext context, uint32_t daemon_pid)
      : Mapper(std::move(connection), OwningStreamBackend(driver, device, context),
               AddressSpace::ForCuda(driver, device, context)),
        driver_(driver),
        context_(context),
        daemon_pid_(daemon_pid) {}

  absl::StatusOr<std::byte*> Map(const v1::Segment& segment, Protection protection,
                                 UniqueFd* kept) override {
    if (!segment.has_ticket()) return OpenIpc(segment);
    const Bytes size(segment.size_bytes());
    // Before the ticket, since the daemon is still exporting.
    MB_ASSIGN_OR_RETURN(std::byte* const base, address_space().Reserve(size));
    absl::StatusOr<std::byte*> mapped = MapTicket(
        segment, kept, [&](int descriptor) { return MapAt(base, descriptor, size, protection); });
    if (!mapped.ok()) address_space().Free(base, size).IgnoreError();
    return mapped;
  }

  absl::Status Unmap(std::byte* base, Bytes size, bool finished) override {
    const Ranges::node_type range = TakeRange(base);
    if (range.empty()) {
      return Call("cuIpcCloseMemHandle", driver_.IpcCloseMemHandle,
                  reinterpret_cast<CUdeviceptr>(base));
    }
    if (!finished) {
      return absl::FailedPreconditionError(
          "a segment stays mapped and charged, because waiting for the device's work failed; "
          "during a graph capture, free buffers behind a stream");
    }
    MB_RETURN_IF_ERROR(address_space().Unmap(base, size));
    // A failure here only loses addresses.
    address_space().Free(base, size).IgnoreError();
    return range.mapped() ? address_space().Drop(*range.mapped()) : absl::OkStatus();
  }

  absl::Status Synchronize() override { return Call("cuCtxSynchronize", driver_.CtxSynchronize); }

 private:
  // The vmm segments that Map has mapped, each with its handle if that could not be dropped.
  using Ranges = std::unordered_map<std::byte*, std::optional<Chunk>>;

  absl::StatusOr<std::byte*> OpenIpc(const v1::Segment& segment) {
    CUipcMemHandle handle{};
    if (segment.ipc_handle().size() != sizeof handle.reserved) {
      return absl::FailedPreconditionError(
          "the daemon granted a segment of an unknown backing; update libmembroker");
    }
    if (std::cmp_equal(getpid(), daemon_pid_)) return SamePidError(daemon_pid_);
    segment.ipc_handle().copy(handle.reserved, sizeof handle.reserved);
    CUdeviceptr address = 0;
    MB_RETURN_IF_ERROR(Call("cuIpcOpenMemHandle", driver_.IpcOpenMemHandle, &address, handle,
                            CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    return reinterpret_cast<std::byte*>(address);
  }

  absl::StatusOr<std::byte*> MapAt(std::byte* base, int descriptor, Bytes size,
                                   Protection protection) {
    MB_ASSIGN_OR_RETURN(const uint64_t handle, address_space().Import(descriptor, size));
    const std::array<Chunk, 1> run = {{{.size = size, .handle = handle}}};
    const absl::Status mapped = address_space().Map(base, run, protection);
    // The mapping alone keeps the memory from here on.
    const absl::Status dropped = address_space().Drop(run.front());
    MB_RETURN_IF_ERROR(mapped);
    const std::lock_guard lock(mutex_);
    ranges_[base] = dropped.ok() ? std::nullopt : std::optional(run.front());
    return base;
  }

  Ranges::node_type TakeRange(std::byte* base) {
    const std::lock_guard lock(mutex_);
    return ranges_.extract(base);
  }

  template <typename Function, typename... Arguments>
  absl::Status Call(const char* name, Function function, Arguments... arguments) {
    const ScopedContext current(driver_, context_);
    MB_RETURN_IF_ERROR(current.status());
    const ScopedRelaxedCapture relaxed(driver_);
    return driver_.Check(function(arguments...), name);
  }

  const Driver& driver_;
  CUcontext context_;
  const uint32_t daemon_pid_;
  std::mutex mutex_;
  Ranges ranges_;
};

class HostMapper final : public Mapper {
 public:
  explicit HostMapper(std::shared_ptr<connection::Connection> connection)
      : Mapper(std::move(connection), stream::StreamBackend::ForHost(), AddressSpace::ForHost()) {}

  absl::StatusOr<std::byte*> Map(const v1::Segment& segment, Protection protection,
                                 UniqueFd* kept) override {
    return MapTicket(segment, kept, [&](int descriptor) {
      return MapHostSegment(descriptor, Bytes(segment.size_bytes()), protection);
    });
  }

  absl::Status Unmap(std::byte* base, Bytes size, bool /*finished*/) override {
    return UnmapHostSegment(base, size);
  }

  absl::Status Synchronize() override { return absl::OkStatus(); }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Mapper>> Mapper::ForCuda(
    std::shared_ptr<connection::Connection> connection, int ordinal, uint32_t daemon_pid) {
  MB_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  CUdevice device = 0;
  MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGet(&device, ordinal), "cuDeviceGet"));
  CUcontext context = nullptr;
  const ScopedRelaxedCapture relaxed(*driver);
  MB_RETURN_IF_ERROR(
      driver->Check(driver->PrimaryCtxRetain(&context, device), "cuDevicePrimaryCtxRetain"));
  return std::make_unique<CudaMapper>(std::move(connection), *driver, device, context, daemon_pid);
}

absl::Status WithWaitError(const absl::Status& waited, absl::Status released) {
  if (waited.ok() || released.ok()) return released;
  return {released.code(), absl::StrCat(released.message(), " (", waited.message(), ")")};
}

std::unique_ptr<Mapper> Mapper::ForHost(std::shared_ptr<connection::Connection> connection) {
  return std::make_unique<HostMapper>(std::move(connection));
}

absl::StatusOr<std::vector<Chunk>> Mapper::Import(const v1::Grant& grant) {
  std::vector<uint64_t> tickets;
  for (const v1::Segment& segment : grant.segments()) {
    if (!segment.has_ticket()) {
      return absl::InternalError("the daemon granted a chunk without the vmm backing");
    }
    tickets.push_back(segment.ticket());
  }
  std::vector<Chunk> chunks;
  chunks.reserve(tickets.size());
  const absl::Status status =
      connection_->RedeemTickets(tickets, [&](size_t index, int descriptor) {
        const v1::Segment& segment = grant.segments(static_cast<int>(index));
        const Bytes size(segment.size_bytes());
        const absl::StatusOr<uint64_t> handle = address_space_->Import(descriptor, size);
        if (handle.ok()) chunks.push_back({ChargeId{segment.id()}, size, *handle});
        return handle.status();
      });
  if (status.ok()) return chunks;
  for (const Chunk& chunk : chunks) address_space_->Drop(chunk).IgnoreError();
  return status;
}

absl::StatusOr<std::byte*> Mapper::MapTicket(
    const v1::Segment& segment, UniqueFd* kept,
    absl::FunctionRef<absl::StatusOr<std::byte*>(int)> map) {
  absl::StatusOr<std::byte*> base;
  const std::array<uint64_t, 1> tickets = {segment.ticket()};
  MB_RETURN_IF_ERROR(connection_->RedeemTickets(tickets, [&](size_t /*index*/, int descriptor) {
    base = map(descriptor);
    if (base.ok() && kept != nullptr) {
      const auto no_fork = connection::HoldOffFork();
      kept->Reset(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
      if (*kept) connection::CloseInChild(kept->get(), no_fork);
    }
    return base.status();
  }));
  return base;
}

}  // namespace mb::memory
