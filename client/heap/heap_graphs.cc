// The part of Heap that keeps the memory of captured CUDA graphs. A replay writes to the addresses
// that were captured, so those stay out of everyone's reach until the driver says that the graph is
// gone.

#include <algorithm>
#include <utility>

#include "client/heap/heap.h"
#include "common/base/status_macros.h"

namespace mb::heap {

using CaptureState = stream::Capture::State;

absl::Status Heap::BeginCapture(StreamCache& cache) {
  if (cache.capture != nullptr) {
    return absl::FailedPreconditionError("the stream's capture has begun already; end it first");
  }
  // With this fence, the cache's free blocks can serve the capture and other streams meanwhile.
  cache.DisableWarmPath();
  FenceIfDirty(cache);
  cache.capture = std::make_shared<GraphMemory>();
  return absl::OkStatus();
}

absl::Status Heap::EndCapture(StreamCache& cache, stream::Graph graph) {
  if (cache.capture == nullptr) {
    return absl::FailedPreconditionError("no capture has begun on the stream; begin one first");
  }
  const absl::StatusOr<stream::Capture> now = settings_.stream_backend->CaptureOf(cache.stream);
  if (now.ok() && now->state != CaptureState::kNone) {
    return absl::FailedPreconditionError(
        "the stream is still capturing; call cudaStreamEndCapture first");
  }
  const std::shared_ptr<GraphMemory> graph_memory = std::exchange(cache.capture, nullptr);
  graph_memory->end_fence_missing = !RecordFence(cache);
  graph_memory->end_fences.Add(cache.LastFence());
  cache.UpdateWarmPath();
  if (graph != nullptr) return TieToGraph(graph_memory, graph);
  ReleaseGraph(*graph_memory);
  return absl::OkStatus();
}

// For a cache that loses its last member, or is closed, between BeginCapture and EndCapture.
void Heap::AbandonCapture(StreamCache& cache) {
  const std::shared_ptr<GraphMemory> graph_memory = std::exchange(cache.capture, nullptr);
  graph_memory->end_fence_missing = true;
  const absl::StatusOr<stream::Capture> now = settings_.stream_backend->CaptureOf(cache.stream);
  if (now.ok() && now->state == CaptureState::kActive) {
    graph_memory->abandoned = true;
    ++abandoned_captures_;
    TieToGraph(graph_memory, now->graph).IgnoreError();
  } else if (graph_memory->used) {
    leaked_graphs_.push_back(graph_memory);
    settings_.parked.Leak(ReleasePayloadFor(graph_memory),
                          "a stream was detached between BeginCapture and EndCapture");
  }
}

// For a capture that the heap has detected, rather than been told of by BeginCapture.
std::shared_ptr<GraphMemory> Heap::GraphMemoryFor(const stream::Capture& capture) {
  if (const auto known = captures_.find(capture.id); known != captures_.end()) return known->second;
  auto graph_memory = std::make_shared<GraphMemory>();
  captures_[capture.id] = graph_memory;
  TieToGraph(graph_memory, capture.graph).IgnoreError();
  return graph_memory;
}

// Has ReleaseGraph run when `graph` is destroyed. If the driver refuses, the leak is counted and
// the memory is held for good.
absl::Status Heap::TieToGraph(const std::shared_ptr<GraphMemory>& graph_memory,
                              stream::Graph graph) {
  absl::Status status = settings_.parked.RetainForGraph(*settings_.stream_backend, graph,
                                                        ReleasePayloadFor(graph_memory));
  if (!status.ok()) leaked_graphs_.push_back(graph_memory);
  return status;
}

// So that a closed heap counts the segments that it can never give back.
void Heap::MarkLeakedGraphSegments() {
  const auto mark_segments = [this](const FreeExtent& extent) {
    for (MappedSegment* mapped : SegmentsOverlapping(extent.range)) mapped->never_releasable = true;
    return false;
  };
  for (const std::shared_ptr<GraphMemory>& graph_memory : leaked_graphs_) {
    for (const std::shared_ptr<PendingFree>& pending : graph_memory->pending_frees) {
      mark_segments(pending->extent);
    }
    for (auto& [stream, list] : graph_memory->reusable) list.TakeIf(mark_segments);
  }
}

// A payload that calls ReleaseGraph when it is dropped.
stream::Payload Heap::ReleasePayloadFor(std::shared_ptr<GraphMemory> graph_memory) {
  const auto release = [self = shared_from_this(), graph_memory = std::move(graph_memory)](void*) {
    const std::lock_guard lock(self->mutex_);
    self->ReleaseGraph(*graph_memory);
  };
  return {.owner = {nullptr, release}};
}

void Heap::ReleaseGraph(GraphMemory& graph_memory) {
  graph_memory.released = true;
  if (graph_memory.abandoned) --abandoned_captures_;
  std::erase_if(captures_, [&](const auto& entry) { return entry.second.get() == &graph_memory; });
  for (auto& [stream, list] : graph_memory.reusable) {
    for (FreeExtent& extent : list.TakeIf([](FreeExtent&) { return true; })) {
      graph_memory.pending_frees.push_back(
          std::make_shared<PendingFree>(PendingFree{std::move(extent)}));
    }
  }
  for (const std::shared_ptr<PendingFree>& pending :
       std::exchange(graph_memory.pending_frees, {})) {
    pending->extent.fences.Add(graph_memory.end_fences);
    pending->unfenced |= graph_memory.end_fence_missing;
    DropPendingFree(pending);
  }
  if (closed_) ScheduleRelease([](const MappedSegment&) { return true; });
  NotifyIdle();
}

// The graph, if it still exists, in whose capture the block was allocated.
std::shared_ptr<GraphMemory> Heap::TakeAllocatingGraph(uintptr_t address) {
  const auto entry = captured_blocks_.extract(address);
  return entry.empty() || entry.mapped()->released ? nullptr : entry.mapped();
}

// An unattached stream tells nobody when its capture ends, so a detected capture counts until its
// graph is gone.
bool Heap::MayBeCapturing() {
  if (!captures_.empty() || abandoned_captures_ > 0 ||
      std::any_of(caches_.all().begin(), caches_.all().end(),
                  [](const auto& cache) { return cache->capture != nullptr; })) {
    return true;
  }
  if (!DriverReportsCapture()) return false;
  WatchForCaptureEnd();
  return true;
}

// Frees a block that was allocated in the capture of `allocating_graph`, or is being freed in a
// capture, or both.
void Heap::FreeToGraphs(FreeExtent extent, const std::shared_ptr<GraphMemory>& allocating_graph,
                        const ResolvedStream& resolved) {
  graph_bytes_ += extent.range.size;
  if (allocating_graph != nullptr && allocating_graph == resolved.capture) {
    return allocating_graph->ReusableOn(resolved.stream).Add(std::move(extent));
  }

  // A block from before the capture is one of the graph's inputs, so even the graph may not reuse
  // it.
  auto pending = std::make_shared<PendingFree>(PendingFree{std::move(extent)});
  for (GraphMemory* graph_memory : {allocating_graph.get(), resolved.capture.get()}) {
    if (graph_memory == nullptr) continue;
    graph_memory->pending_frees.push_back(pending);
    graph_memory->used = true;
  }
  // The block also waits for the work that its stream has outside the capture. A capturing stream
  // cannot be identified. If its handle leads to a destroyed stream's cache, that cache is never
  // fenced again, so the guess is safe.
  StreamCache* cache =
      resolved.cache != nullptr ? resolved.cache : caches_.LatestWithHandle(resolved.stream);
  if (cache == nullptr || !cache->fault.ok()) {
    pending->unfenced = true;
    return DropPendingFree(pending);
  }
  cache->Defer(std::move(pending));
  if (!resolved.fence_forbidden) {
    RecordFence(*cache);
  } else if (cache->attached() && cache->capture == nullptr && !closed_) {
    WatchForCaptureEnd();
  }
}

// The caller is about to drop its reference to `pending`. If that is the last, this frees the
// memory.
void Heap::DropPendingFree(const std::shared_ptr<PendingFree>& pending) {
  if (pending.use_count() > 1) return;
  graph_bytes_ -= pending->extent.range.size;
  if (pending->unfenced) {
    QuarantineUntilRelease(pending->extent.range);
  } else {
    central_list_.Add(std::move(pending->extent));
  }
}

}  // namespace mb::heap
