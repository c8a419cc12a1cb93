add_library(mb_trace_writer STATIC protected_files.cc writer.cc)
target_link_libraries(mb_trace_writer PUBLIC mb_common)

add_library(mb_trace STATIC csv_reader.cc trace.cc)
target_link_libraries(mb_trace PUBLIC mb_common mb_trace_writer
  PRIVATE absl::flat_hash_map "${CSV_LIBRARY}")
