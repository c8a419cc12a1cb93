add_library(mb_common STATIC
  bytes.cc clock.cc device_list.cc driver.cc event.cc event_ring.cc files.cc guarded_mapping.cc
  ring_format.cc set_aside.cc shared_metadata.cc size_spec.cc socket_path.cc text.cc unix_socket.cc
  user_id.cc utf8.cc)
target_compile_definitions(mb_common PUBLIC MEMBROKER_VERSION="${PROJECT_VERSION}")
target_link_libraries(mb_common PUBLIC
  absl::status absl::statusor absl::strings absl::str_format cuda_header Threads::Threads
  ${CMAKE_DL_LIBS})
