// Heap, a stream-ordered allocator like cudaMallocAsync, and Member, a limit inside a heap.
// membroker/heap.h has the details of each call.

#pragma once

#include <cstdint>
#include <string>

#include "membroker/base.hpp"
#include "membroker/client.hpp"
#include "membroker/heap.h"

namespace membroker {

using HeapReport = membroker_heap_report;
using MemberReport = membroker_member_report;

struct MemberOptions {
  Size max{};
  std::string name{};
  // Saves a driver call in each allocation and free. Every capture must then be announced.
  bool skip_capture_check = false;
};

// A limit inside a heap. Destroying it detaches it; its stream must outlive it.
class Member : public detail::Owner<membroker_member, membroker_member_detach> {
 public:
  using Owner::Owner;

  void* Allocate(uint64_t size, Wait wait = {}) const {
    return detail::Receive<void*>(membroker_member_allocate, get(), size,
                                  detail::Nanoseconds(wait));
  }
  void Free(void* block) const { detail::Check(membroker_member_free(get(), block)); }

  void* Allocate(uint64_t size, void* stream, Wait wait = {}) const {
    return detail::Receive<void*>(membroker_member_allocate_on, get(), size, stream,
                                  detail::Nanoseconds(wait));
  }
  void Free(void* block, void* stream) const {
    detail::Check(membroker_member_free_on(get(), block, stream));
  }

  // Announces a capture, before cudaStreamBeginCapture. Required only with `skip_capture_check`.
  void BeginCapture() const { detail::Check(membroker_member_begin_capture(get())); }
  // After cudaStreamEndCapture and before the graph is instantiated. Null if the capture failed.
  void EndCapture(void* graph) const { detail::Check(membroker_member_end_capture(get(), graph)); }

  MemberReport report() const {
    return detail::Fetch<MemberReport>(membroker_member_get_report, get());
  }
  uint64_t id() const { return report().id; }

  void Detach() { membroker_member_detach(release()); }
};

// What a cache domain calls a member.
using Scope = Member;

// Carves blocks from the segments that the daemon grants to a client. Destroying the heap frees
// every block, and gives the memory back once its work has finished.
class Heap : public detail::Owner<membroker_heap, membroker_heap_destroy> {
 public:
  using Owner::Owner;

  explicit Heap(const Client& client, int device = 0)
      : Owner(detail::Receive<membroker_heap*>(membroker_heap_create, client.get(), device)) {}

  Member Attach(void* stream, const MemberOptions& options = {}) const {
    const membroker_member_options c = ToC(options);
    return Member(detail::Receive<membroker_member*>(membroker_heap_attach, get(), stream, &c));
  }
  // A limit whose every call names a stream.
  Scope OpenScope(const MemberOptions& options = {}) const {
    const membroker_member_options c = ToC(options);
    return Scope(detail::Receive<membroker_member*>(membroker_heap_open_scope, get(), &c));
  }

  void* Allocate(uint64_t size, void* stream, Wait wait = {}) const {
    return detail::Receive<void*>(membroker_heap_allocate, get(), size, stream,
                                  detail::Nanoseconds(wait));
  }
  void Free(void* block, void* stream) const {
    detail::Check(membroker_heap_free_on(get(), block, stream));
  }
  // On the attached stream that the block was allocated for.
  void Free(void* block) const { detail::Check(membroker_heap_free(get(), block)); }

  // Gives idle segments back until `bytes` have gone, and tells how many did.
  uint64_t Trim(uint64_t bytes = kUnlimited) const {
    return detail::Receive<uint64_t>(membroker_heap_trim, get(), bytes);
  }

  // Writes the heap's allocations and frees to a trace file.
  void StartRecording(const std::string& path) const {
    detail::Check(membroker_heap_start_recording(get(), detail::ToC(path)));
  }
  void StopRecording() const { detail::Check(membroker_heap_stop_recording(get())); }

  HeapReport report() const { return detail::Fetch<HeapReport>(membroker_heap_get_report, get()); }

 private:
  static membroker_member_options ToC(const MemberOptions& options) {
    return {sizeof(membroker_member_options), options.max.get(), detail::ToC(options.name),
            options.skip_capture_check ? uint64_t{MEMBROKER_MEMBER_SKIP_CAPTURE_CHECK} : 0};
  }
};

}  // namespace membroker
