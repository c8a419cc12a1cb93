add_library(mb_trace_writer STATIC writer.cc)
target_link_libraries(mb_trace_writer PUBLIC mb_common)

add_library(mb_trace STATIC csv_reader.cc trace.cc)
target_link_libraries(mb_trace PUBLIC mb_common PRIVATE absl::flat_hash_map "${CSV_LIBRARY}")
