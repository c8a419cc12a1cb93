add_library(membroker_client SHARED
  boundary.cc buffer.cc callbacks.cc client.cc device_access.cc events.cc heap.cc interrupt.cc
  pool.cc records.cc shared.cc stream.cc)
add_library(membroker::membroker ALIAS membroker_client)
target_link_libraries(membroker_client PRIVATE mb_heap mb_memory)
target_include_directories(membroker_client PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/client/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

# The library's threads last as long as the process, so dlclose must leave its code in place.
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(membroker_client PRIVATE
  "LINKER:--version-script=${exports}" LINKER:-z,nodelete LINKER:--as-needed)
set_target_properties(membroker_client PROPERTIES
  OUTPUT_NAME membroker EXPORT_NAME membroker VERSION "${PROJECT_VERSION}" SOVERSION 0
  LINK_DEPENDS "${exports}")

install(TARGETS membroker_client EXPORT membroker LIBRARY NAMELINK_COMPONENT development)
install(EXPORT membroker NAMESPACE membroker:: FILE membroker-config.cmake
  DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/membroker" COMPONENT development)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/client/include/membroker" TYPE INCLUDE
  COMPONENT development)
