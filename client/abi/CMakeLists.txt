# The agent has a private copy of these functions.
add_library(mb_abi OBJECT
  boundary.cc buffer.cc callbacks.cc client.cc device_access.cc events.cc heap.cc interrupt.cc
  pool.cc records.cc shared.cc stream.cc)
target_link_libraries(mb_abi PUBLIC mb_heap mb_memory)

add_library(membroker_client SHARED)
add_library(membroker::membroker ALIAS membroker_client)
target_link_libraries(membroker_client PRIVATE mb_abi)
target_include_directories(membroker_client PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/client/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

make_self_contained(membroker_client exports.map)
set_target_properties(membroker_client PROPERTIES
  OUTPUT_NAME membroker EXPORT_NAME membroker VERSION "${PROJECT_VERSION}" SOVERSION 0)

install(TARGETS membroker_client EXPORT membroker LIBRARY NAMELINK_COMPONENT development)
install(EXPORT membroker NAMESPACE membroker:: FILE membroker-config.cmake
  DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/membroker" COMPONENT development)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/client/include/membroker" TYPE INCLUDE
  COMPONENT development)
