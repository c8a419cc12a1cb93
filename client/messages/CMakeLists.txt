set(proto_root "${PROJECT_SOURCE_DIR}/proto")
set(protos membroker/v1/broker.proto membroker/v1/events.proto membroker/v1/shared.proto
  membroker/v1/usage.proto)
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.h" OUTPUT_VARIABLE headers)
list(TRANSFORM protos PREPEND "${proto_root}/")
add_custom_command(OUTPUT messages.pb.cc ${headers} BYPRODUCTS descriptors.pb
  COMMAND protobuf::protoc "-I${proto_root}" --descriptor_set_out=descriptors.pb ${protos}
  COMMAND "${CMAKE_COMMAND}" -E env "PYTHONPATH=${PROJECT_SOURCE_DIR}/scripts"
          "${Python_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/generate.py" descriptors.pb .
  DEPENDS ${protos} generate.py "${PROJECT_SOURCE_DIR}/scripts/proto_schema.py" VERBATIM)

add_library(mb_messages STATIC message.cc messages.pb.cc "${proto_root}/convert.cc"
  "${proto_root}/convert_shared.cc")
target_include_directories(mb_messages SYSTEM
  PUBLIC "${CMAKE_CURRENT_BINARY_DIR}" PRIVATE "${PROTOZERO_HEADER_DIR}")
target_link_libraries(mb_messages PUBLIC mb_common)
