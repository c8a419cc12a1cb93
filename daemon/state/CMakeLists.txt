add_library(mb_state STATIC state_file.cc)
target_sources(mb_state PRIVATE journal.cc journal_format.cc record_codec.cc)
target_sources(mb_state PRIVATE
  baseline.cc domain_keeper.cc domain_values.cc store.cc stored_state.cc)
target_link_libraries(mb_state PUBLIC mb_core mb_device PRIVATE ZLIB::ZLIB)
