add_library(mb_memory STATIC
  address_space.cc allocation.cc attempts.cc buffer.cc client.cc devices.cc heap_source.cc
  idle_memory.cc mapper.cc notice_handler.cc open_device.cc poller.cc reservation.cc
  shared_mappings.cc shared_use.cc)
target_include_directories(mb_memory PUBLIC "${PROJECT_SOURCE_DIR}/client/include")
target_link_libraries(mb_memory PUBLIC mb_connection mb_stream)
