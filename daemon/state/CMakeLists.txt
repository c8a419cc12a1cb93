set(messages)
generate_proto("${PROJECT_SOURCE_DIR}" daemon/state/journal.proto)
add_library(mb_journal_proto STATIC ${messages})
target_include_directories(mb_journal_proto SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(mb_journal_proto PUBLIC protobuf::libprotobuf)

add_library(mb_state STATIC
  config_baseline.cc domain_notes.cc domain_values.cc guarantee_fit.cc journal.cc journal_format.cc
  persistent_domains.cc record_codec.cc record_reader_v1.cc state_store.cc stored_state.cc)
target_link_libraries(mb_state PUBLIC mb_core mb_daemon_base mb_device PRIVATE mb_journal_proto)
