add_library(mb_state STATIC
  baseline.cc domain_keeper.cc domain_values.cc journal.cc journal_format.cc record_codec.cc
  state_file.cc store.cc stored_state.cc)
target_link_libraries(mb_state PUBLIC mb_core mb_device PRIVATE ZLIB::ZLIB)
