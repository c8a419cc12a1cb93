# Headers only, installed beside the library's. A program that includes rmm.hpp or thrust.hpp brings
# RMM or Thrust itself.
add_library(membroker_adapters INTERFACE)
add_library(membroker::adapters ALIAS membroker_adapters)
target_include_directories(membroker_adapters INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>")
target_link_libraries(membroker_adapters INTERFACE membroker_client)
set_target_properties(membroker_adapters PROPERTIES EXPORT_NAME adapters)

install(TARGETS membroker_adapters EXPORT membroker)
install(DIRECTORY membroker TYPE INCLUDE COMPONENT development)
