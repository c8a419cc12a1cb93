// Agent's handler for each driver call that the shim intercepts.

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "client/preload/agent/accounting/footprint.h"
#include "client/preload/agent/agent.h"
#include "client/preload/agent/base/now.h"
#include "client/preload/agent/base/timing.h"
#include "common/cuda/relaxed_capture.h"

namespace mb::preload {
namespace {

// The start of a CUgraphNodeParams, whose union begins at this offset in every version.
struct NodeParameters {
  CUgraphNodeType type;
  int reserved[3];
  CUDA_MEM_ALLOC_NODE_PARAMS allocation;
};

// CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN, which toolkits up to 13.0 lack: a part of the device
// whose ordinal is the first byte of the id.
constexpr int kLocalityDomain = 6;

uint64_t NameOf(CUdeviceptr address) { return address; }
uint64_t NameOf(const void* object) { return reinterpret_cast<uintptr_t>(object); }

CUresult RemoveBlock(DriverCall call, BlockTable& blocks, uint64_t name) {
  std::optional<BlockTable::Block> block = blocks.Remove(name);
  const CUresult result = call();
  if (block && result != CUDA_SUCCESS) blocks.Add(name, *std::move(block));
  return result;
}

}  // namespace

CUresult Agent::TotalMemory(DriverCall call, size_t* total, CUdevice device) {
  const CUresult result = call();
  if (result != CUDA_SUCCESS || total == nullptr || !daemon_.Knows(device)) return result;
  if (const auto visible = daemon_.tracker(device).GetVisibleMemory(Bytes(*total))) {
    *total = visible->total.count();
  }
  return result;
}

CUresult Agent::MemoryInfo(DriverCall call, size_t* free, size_t* total) {
  DriverApi::ContextAndDevice current;
  CUresult result = call();
  if (result == CUDA_SUCCESS) result = cuda_.Current(current);
  if (result != CUDA_SUCCESS || !daemon_.Knows(current.device)) return result;
  pools_.Refresh();
  const std::optional<VisibleMemory> visible =
      daemon_.tracker(current.device)
          .GetVisibleMemory(total == nullptr ? Bytes::Unlimited() : Bytes(*total));
  if (visible && total != nullptr) *total = visible->total.count();
  if (visible && free != nullptr) *free = visible->free.count();
  return result;
}

CUresult Agent::CallWithReserved(DriverCall call, CUdevice device, Bytes size,
                                 TrackedBytes& tracked, Mobility mobility) {
  if (size.zero() || !daemon_.Knows(device)) return call();
  std::call_once(allocated_, &Agent::OnFirstAllocation, this);
  FinishPostponedFrees();
  pools_.MakeRoom(device, size);
  DaemonClient::Wait wait = daemon_.BeginWait(device, size);
  do {
    if (!daemon_.Take(device, size, size, wait, tracked, mobility)) break;
    const CUresult result = call();
    spiller_.OnActivity();
    if (result == CUDA_SUCCESS) {
      daemon_.OnAllocated(size);
    } else {
      tracked.Undo();
    }
    if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  } while (daemon_.AwaitDriver(device, size, wait, mobility));
  return CUDA_ERROR_OUT_OF_MEMORY;
}

template <typename Name>
CUresult Agent::AddBlock(DriverCall call, BlockTable& blocks, const Name* name, Bytes size) {
  if (name == nullptr) return call();
  DriverApi::ContextAndDevice current;
  if (const CUresult found = cuda_.Current(current); found != CUDA_SUCCESS) return found;
  TrackedBytes tracked;
  const CUresult result = CallWithReserved(call, current.device, size, tracked);
  if (result == CUDA_SUCCESS && !tracked.size().zero()) {
    blocks.Add(NameOf(*name), {current.context, std::move(tracked)});
  }
  return result;
}

template CUresult Agent::AddBlock(DriverCall, BlockTable&, const CUdeviceptr*, Bytes);

CUresult Agent::Allocate(DriverCall call, CUdeviceptr* address, size_t size) {
  if (spiller_.enabled() && address != nullptr && Bytes(size) >= kSegmentUnit) {
    return AllocateMapped(call, *address, size);
  }
  return AddBlock(call, addresses_, address, Footprint(Bytes(size)));
}

// The driver moves managed memory out when the device is full, so it may exceed the device and
// needs no room. Only a cap has to count it, or it would be a way around that.
CUresult Agent::AllocateManaged(DriverCall call, const CUdeviceptr* address, size_t size) {
  DriverApi::ContextAndDevice current;
  if (const CUresult found = cuda_.Current(current); found != CUDA_SUCCESS) return found;
  return daemon_.HasCap(current.device)
             ? AddBlock(call, addresses_, address, Footprint(Bytes(size)))
             : call();
}

CUresult Agent::AllocatePitched(DriverCall call, const CUdeviceptr* address, const size_t* pitch,
                                size_t width, size_t height) {
  DriverApi::ContextAndDevice current;
  if (const CUresult found = cuda_.Current(current); found != CUDA_SUCCESS) return found;
  const Bytes likely = Footprint(LikelyPitch(Bytes(width)) * height);
  const CUresult result = AddBlock(call, addresses_, address, likely);
  if (result != CUDA_SUCCESS || address == nullptr || pitch == nullptr) return result;
  const Bytes size = Footprint(Bytes(*pitch) * height);
  if (size == likely) return result;
  std::optional<BlockTable::Block> block = addresses_.Remove(*address);
  if (!block) return result;
  block->tracked.ShrinkTo(size);
  DaemonClient::Wait wait = daemon_.BeginWait(current.device, size - likely);
  if (!daemon_.Take(current.device, size - likely, size, wait, block->tracked)) {
    cuda_.MemFree(*address);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  addresses_.Add(*address, *std::move(block));
  return result;
}

// Either kind of free takes either kind of address.
CUresult Agent::Free(DriverCall call, CUdeviceptr address) {
  if (const std::optional<MappedAllocations::Allocation> mapped = MappedAt(address)) {
    if (CaptureForbidsAllocating()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    const bool own = mapped->address == address && !mapped->imported;
    return own ? FreeMapped(*mapped) : CUDA_ERROR_INVALID_VALUE;
  }
  const auto free_in_pool = [&] { return pools_.Free(call, address); };
  return RemoveBlock(DriverCall(&free_in_pool), addresses_, address);
}

CUresult Agent::CreateArray(DriverCall call, const CUarray* array,
                            const CUDA_ARRAY_DESCRIPTOR* shape) {
  if (shape == nullptr) return call();
  const CUDA_ARRAY3D_DESCRIPTOR flat{shape->Width, shape->Height, 0, shape->Format,
                                     shape->NumChannels};
  return CreateArray(call, array, &flat);
}

CUresult Agent::CreateArray(DriverCall call, const CUarray* array,
                            const CUDA_ARRAY3D_DESCRIPTOR* shape) {
  return shape == nullptr ? call() : AddBlock(call, arrays_, array, ArrayFootprint(*shape, 1));
}

CUresult Agent::CreateMipmap(DriverCall call, const CUmipmappedArray* mipmap,
                             const CUDA_ARRAY3D_DESCRIPTOR* shape, unsigned levels) {
  if (shape == nullptr) return call();
  return AddBlock(call, arrays_, mipmap, ArrayFootprint(*shape, levels));
}

CUresult Agent::DestroyArray(DriverCall call, const void* array_or_mipmap) {
  return RemoveBlock(call, arrays_, NameOf(array_or_mipmap));
}

std::optional<CUdevice> Agent::DeviceAt(const CUmemLocation& location) const {
  int type = 0;  // It may be a value that this toolkit's enumeration cannot hold.
  std::memcpy(&type, &location.type, sizeof type);
  const CUdevice device = type == kLocalityDomain ? location.id & 0xff : location.id;
  const bool on_device = type == CU_MEM_LOCATION_TYPE_DEVICE || type == kLocalityDomain;
  return on_device && daemon_.Knows(device) ? std::optional(device) : std::nullopt;
}

CUresult Agent::AllocateAsync(DriverCall call, const CUdeviceptr* address, size_t size,
                              CUmemoryPool pool, CUstream stream) {
  if (address == nullptr || size == 0) return call();
  std::call_once(allocated_, &Agent::OnFirstAllocation, this);
  if (!cuda_.IsCapturing(stream)) return pools_.Allocate(call, address, Bytes(size), pool, stream);
  CUdevice device = 0;
  const bool found = cuda_.DeviceOf(stream, device) == CUDA_SUCCESS;
  return AddGraphMemory(call, found ? std::optional(device) : std::nullopt, Bytes(size));
}

// A captured free frees nothing yet.
CUresult Agent::FreeAsync(DriverCall call, CUdeviceptr address, CUstream stream) {
  if (cuda_.IsCapturing(stream)) return call();
  const std::optional<MappedAllocations::Allocation> mapped = MappedAt(address);
  if (!mapped || mapped->address != address || mapped->imported) return Free(call, address);
  const ScopedRelaxedCapture during_any_capture(cuda_);
  const CUresult waited = cuda_.StreamSynchronize(stream);
  return waited == CUDA_SUCCESS ? RemoveMapped(*mapped) : waited;
}

CUresult Agent::CreatePool(DriverCall call, const CUmemoryPool* pool,
                           const CUmemPoolProps* properties) {
  const CUresult result = call();
  if (result != CUDA_SUCCESS) return result;
  const bool pinned = properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED;
  pools_.OnCreated(*pool, pinned ? DeviceAt(properties->location) : std::nullopt);
  return result;
}

CUresult Agent::DestroyPool(DriverCall call, CUmemoryPool pool) {
  return pools_.Destroy(call, pool);
}

CUresult Agent::Trim(DriverCall call) {
  const CUresult result = call();
  pools_.Refresh();
  return result;
}

CUresult Agent::AddGraphMemory(DriverCall call, std::optional<CUdevice> device, Bytes size) {
  pools_.OnAllocationNode();
  if (!device || !daemon_.Knows(*device)) return call();
  ReservationTracker& tracker = daemon_.tracker(*device);
  TrackedBytes tracked;
  DaemonClient::Wait no_wait{.began = Now()};
  if (tracker.WouldExceedLimit(size - tracker.state().used) &&
      !daemon_.Take(*device, size, size, no_wait, tracked)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  return call();
}

CUresult Agent::AddAllocationNode(DriverCall call, const CUDA_MEM_ALLOC_NODE_PARAMS* node) {
  if (node == nullptr) return call();
  return AddGraphMemory(call, DeviceAt(node->poolProps.location), Bytes(node->bytesize));
}

CUresult Agent::AddNode(DriverCall call, const void* node) {
  if (node == nullptr) return call();
  NodeParameters parameters{};
  std::memcpy(&parameters, node, sizeof parameters);
  if (parameters.type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) return call();
  return AddAllocationNode(call, &parameters.allocation);
}

CUresult Agent::LaunchGraph(DriverCall call, CUgraphExec graph, CUstream stream) {
  return pools_.Launch(call, graph, stream);
}

CUresult Agent::DestroyGraph(DriverCall call, CUgraphExec graph) {
  pools_.ForgetGraph(graph);
  return call();
}

CUresult Agent::BeginCapture(DriverCall call, CUstream stream) {
  CUcontext context = cuda_.ContextOf(stream);
  PauseWatchers(Duration::max());
  const CUresult result = call();
  if (result == CUDA_SUCCESS) captures_.OnBegun(stream, context);
  cache_access_.Open();
  return result;
}

// Some errors end the capture and others do not.
CUresult Agent::EndCapture(DriverCall call, CUstream stream) {
  const CUresult result = call();
  if (!cuda_.IsCapturing(stream)) captures_.OnEnded(stream);
  FinishPostponedFrees();
  return result;
}

// The driver may give the handle to another thread's new stream before the call returns.
CUresult Agent::DestroyStream(DriverCall call, CUstream stream) {
  const CaptureTracker::Removed capture = captures_.Remove(stream);
  return call();
}

// Unless the daemon keeps the room for others, the driver is tried before anything is reclaimed. A
// context lies outside the budget, and may fit where no allocation would.
CUresult Agent::CreateContext(DriverCall call, CUdevice device, const CUcontext* created) {
  python_.Connect();
  for (CacheWatcher& watcher : watchers_) watcher.Prepare();
  if (!daemon_.BeforeContext(device)) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult result = call();
  if (result == CUDA_ERROR_OUT_OF_MEMORY && daemon_.Knows(device)) {
    DaemonClient::Wait wait = daemon_.BeginWait(device, Bytes());
    while (result == CUDA_ERROR_OUT_OF_MEMORY && daemon_.AwaitRoomForContext(device, wait)) {
      result = call();
    }
  }
  if (result != CUDA_SUCCESS) return result;
  daemon_.OnContext(device);
  if (created != nullptr) {
    const auto lock = memory_.Lock();
    spiller_.contexts().OnCreated(*created);
  }
  return result;
}

// Handles and pools outlive every context.
CUresult Agent::EndContext(DriverCall call, CUcontext context, const std::function<bool()>& ended) {
  // Not for ever: the CUDA runtime may hold a lock, while it ends a context, that a watcher needs.
  PauseWatchers(AgentTiming::kEndContextTimeout);
  auto no_move = memory_.Lock();
  const CUresult result = call();
  if (result == CUDA_SUCCESS && context != nullptr && ended()) {
    mapped_.RemoveAllOf(context);
    spiller_.OnContextEnded(context);
    no_move.unlock();
    captures_.OnContextEnded(context);
    addresses_.DropAllOf(context);
    arrays_.DropAllOf(context);
    pools_.Refresh();
  }
  cache_access_.Open();
  return result;
}

CUresult Agent::DestroyContext(DriverCall call, CUcontext context) {
  return EndContext(call, context, [] { return true; });
}

CUresult Agent::ReleasePrimaryContext(DriverCall call, CUdevice device) {
  return EndContext(call, cuda_.PrimaryContext(device),
                    [&] { return cuda_.PrimaryContext(device) == nullptr; });
}

CUresult Agent::ResetPrimaryContext(DriverCall call, CUdevice device) {
  return DestroyContext(call, cuda_.PrimaryContext(device));
}

}  // namespace mb::preload
