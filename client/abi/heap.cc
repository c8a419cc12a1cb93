// The C functions of membroker/heap.h: heaps, and their members and scopes.

#include "membroker/heap.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/abi/device_access.h"
#include "client/abi/handles.h"
#include "client/heap/heap.h"
#include "client/heap/member.h"
#include "client/heap/recording.h"
#include "common/base/size_spec.h"
#include "membroker/client.h"

struct membroker_heap {
  std::shared_ptr<mb::heap::Heap> heap;
  mb::Bytes device_total;
};

struct membroker_member {
  mb::heap::Member member;
};

namespace {

using mb::Bytes;
using mb::abi::EndHandle;
using mb::abi::Guard;
using mb::abi::ToDuration;
using mb::abi::WriteReport;
using mb::stream::Stream;
using MaybeStream = std::optional<Stream>;

static_assert(MEMBROKER_BLOCK_ALIGNMENT == mb::heap::kGranule);

Stream ToStream(void* stream) { return static_cast<Stream>(stream); }

absl::StatusOr<Bytes> ToLimit(membroker_size size, Bytes device_total) {
  if (size.unit == MEMBROKER_SIZE_UNSET && size.value == 0) return Bytes::Unlimited();
  if (size.unit == MEMBROKER_SIZE_BYTES) return Bytes(size.value);
  if (size.unit == MEMBROKER_SIZE_MILLIONTHS && size.value <= mb::SizeSpec::kWhole) {
    return mb::SizeSpec::Share(size.value).Resolve(device_total);
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("max has unit %d and value %d; give bytes, or millionths up to %d", size.unit,
                      size.value, mb::SizeSpec::kWhole));
}

membroker_status OpenMember(membroker_heap* heap, MaybeStream stream,
                            const membroker_member_options* options, membroker_member** member) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(heap);
    MB_REQUIRE(member);
    MB_ASSIGN_OR_RETURN(const membroker_member_options given,
                        mb::abi::ReadOptions(options, offsetof(membroker_member_options, flags)));
    if ((given.flags & ~uint64_t{MEMBROKER_MEMBER_SKIP_CAPTURE_CHECK}) != 0) {
      return mb::abi::UnknownFlags(given.flags);
    }
    MB_ASSIGN_OR_RETURN(const Bytes max, ToLimit(given.max, heap->device_total));
    MB_ASSIGN_OR_RETURN(
        mb::heap::Member opened,
        mb::heap::Member::Open(heap->heap, stream,
                               {max, given.name != nullptr ? given.name : "", given.flags != 0}));
    *member = new membroker_member{std::move(opened)};
    return absl::OkStatus();
  });
}

// These stay out of line, so that the warm calls need no stack frame for them.

[[gnu::noinline]] membroker_status AllocateSlow(membroker_heap* heap, uint64_t size, Stream stream,
                                                uint64_t wait_ns, void** block) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(heap);
    MB_REQUIRE(block);
    MB_ASSIGN_OR_RETURN(*block, heap->heap->Allocate(size, stream, ToDuration(wait_ns)));
    return absl::OkStatus();
  });
}

[[gnu::noinline]] membroker_status AllocateSlow(membroker_member* member, uint64_t size,
                                                MaybeStream stream, uint64_t wait_ns,
                                                void** block) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(member);
    MB_REQUIRE(block);
    MB_ASSIGN_OR_RETURN(*block, member->member.Allocate(size, stream, ToDuration(wait_ns)));
    return absl::OkStatus();
  });
}

[[gnu::noinline]] membroker_status FreeSlow(membroker_heap* heap, void* block, MaybeStream stream) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(heap);
    return heap->heap->Free(block, stream);
  });
}

[[gnu::noinline]] membroker_status FreeSlow(membroker_member* member, void* block,
                                            MaybeStream stream) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(member);
    return member->member.Free(block, stream);
  });
}

}  // namespace

membroker_status membroker_heap_create(membroker_client* client, int device,
                                       membroker_heap** heap) {
  membroker_device_info info = MEMBROKER_INIT(membroker_device_info);
  if (const membroker_status code = membroker_client_get_device(client, device, &info)) return code;
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(heap);
    MB_ASSIGN_OR_RETURN(const mb::abi::DeviceAccess access, mb::abi::OpenDevice(client, device));
    auto made = std::make_shared<mb::heap::Heap>(
        mb::heap::HeapSettings{access.source, access.stream_backend, access.parked, access.kind,
                               /*release_blocks=*/info.backend != MEMBROKER_BACKEND_HOST,
                               /*address_range=*/Bytes(info.total_bytes) * 4});
    if (const std::optional<std::string> path = mb::heap::Recording::PathFromEnvironment()) {
      if (const absl::Status started = made->StartRecording(*path, mb::trace::IfTaken::kAddNumber);
          !started.ok()) {
        return absl::Status(started.code(),
                            absl::StrFormat("MEMBROKER_TRACE: %s", started.message()));
      }
    }
    MB_RETURN_IF_ERROR(mb::abi::RegisterHeap(client, access.index, made));
    *heap = new membroker_heap{std::move(made), Bytes(info.total_bytes)};
    return absl::OkStatus();
  });
}

void membroker_heap_destroy(membroker_heap* heap) {
  EndHandle(heap, [](const membroker_heap& own) {
    own.heap->Close();
    return absl::OkStatus();
  });
}

[[gnu::flatten]] membroker_status membroker_heap_allocate(membroker_heap* heap, uint64_t size,
                                                          void* stream, uint64_t wait_ns,
                                                          void** block) {
  if (heap != nullptr && block != nullptr) {
    if (void* warm = heap->heap->TryAllocate(size, ToStream(stream))) {
      *block = warm;
      return MEMBROKER_OK;
    }
  }
  return AllocateSlow(heap, size, ToStream(stream), wait_ns, block);
}

[[gnu::flatten]] membroker_status membroker_heap_free_on(membroker_heap* heap, void* block,
                                                         void* stream) {
  if (heap != nullptr && heap->heap->TryFree(block, ToStream(stream))) return MEMBROKER_OK;
  return FreeSlow(heap, block, ToStream(stream));
}

[[gnu::flatten]] membroker_status membroker_heap_free(membroker_heap* heap, void* block) {
  if (heap != nullptr && heap->heap->TryFree(block)) return MEMBROKER_OK;
  return FreeSlow(heap, block, std::nullopt);
}

membroker_status membroker_heap_trim(membroker_heap* heap, uint64_t bytes, uint64_t* released) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(heap);
    const Bytes given = heap->heap->Trim(Bytes(bytes), /*wait=*/true);
    if (released != nullptr) *released = given.count();
    return absl::OkStatus();
  });
}

membroker_status membroker_heap_get_report(membroker_heap* heap, membroker_heap_report* report) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(heap);
    const mb::heap::HeapReport now = heap->heap->Report();
    const mb::heap::SourceCallCounts traffic = heap->heap->source_calls();
    return WriteReport({.segments = now.segments,
                        .reserved_bytes = now.usage.reserved_current.count(),
                        .peak_reserved_bytes = now.usage.reserved_high.count(),
                        .used_bytes = now.usage.used_current.count(),
                        .peak_used_bytes = now.usage.used_high.count(),
                        .graph_bytes = now.graph.count(),
                        .quarantined_bytes = now.quarantined.count(),
                        .growth_requests = traffic.growth_requests,
                        .growths = traffic.growths,
                        .releases = traffic.releases,
                        .moves = traffic.moves},
                       report);
  });
}

membroker_status membroker_heap_start_recording(membroker_heap* heap, const char* path) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(heap);
    MB_REQUIRE(path);
    return heap->heap->StartRecording(path);
  });
}

membroker_status membroker_heap_stop_recording(membroker_heap* heap) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(heap);
    return heap->heap->StopRecording();
  });
}

membroker_status membroker_heap_attach(membroker_heap* heap, void* stream,
                                       const membroker_member_options* options,
                                       membroker_member** member) {
  return OpenMember(heap, ToStream(stream), options, member);
}

membroker_status membroker_heap_open_scope(membroker_heap* heap,
                                           const membroker_member_options* options,
                                           membroker_member** scope) {
  return OpenMember(heap, std::nullopt, options, scope);
}

void membroker_member_detach(membroker_member* member) {
  EndHandle(member, [](const membroker_member&) { return absl::OkStatus(); });
}

[[gnu::flatten]] membroker_status membroker_member_allocate(membroker_member* member, uint64_t size,
                                                            uint64_t wait_ns, void** block) {
  if (member != nullptr && block != nullptr) {
    if (void* warm = member->member.TryAllocate(size)) {
      *block = warm;
      return MEMBROKER_OK;
    }
  }
  return AllocateSlow(member, size, std::nullopt, wait_ns, block);
}

[[gnu::flatten]] membroker_status membroker_member_free(membroker_member* member, void* block) {
  if (member != nullptr && member->member.TryFree(block)) return MEMBROKER_OK;
  return FreeSlow(member, block, std::nullopt);
}

membroker_status membroker_member_allocate_on(membroker_member* member, uint64_t size, void* stream,
                                              uint64_t wait_ns, void** block) {
  return AllocateSlow(member, size, ToStream(stream), wait_ns, block);
}

membroker_status membroker_member_free_on(membroker_member* member, void* block, void* stream) {
  return FreeSlow(member, block, ToStream(stream));
}

membroker_status membroker_member_begin_capture(membroker_member* member) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(member);
    return member->member.BeginCapture();
  });
}

membroker_status membroker_member_end_capture(membroker_member* member, void* graph) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(member);
    return member->member.EndCapture(static_cast<mb::stream::Graph>(graph));
  });
}

membroker_status membroker_member_get_report(membroker_member* member,
                                             membroker_member_report* report) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(member);
    const mb::heap::MemberReport now = member->member.Report();
    return WriteReport({.id = now.id,
                        .max_bytes = now.max.count(),
                        .used_bytes = now.used.count(),
                        .peak_used_bytes = now.peak_used.count(),
                        .refusals = now.refusals},
                       report);
  });
}
