add_library(mb_heap STATIC
  address_budget.cc address_plan.cc arena.cc biased_lock.cc deferred_fences.cc free.cc gather.cc
  graphs.cc growth.cc heap.cc lane.cc lane_table.cc mapping.cc member.cc pool.cc reclaim.cc
  recording.cc request.cc)
target_link_libraries(mb_heap PUBLIC mb_stream PRIVATE mb_trace_writer)
