add_library(mb_daemon_base STATIC log.cc state_file.cc stderr_writer.cc)
target_link_libraries(mb_daemon_base PUBLIC mb_common PRIVATE ZLIB::ZLIB)
