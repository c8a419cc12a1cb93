# The library has its own copy of the messages, for protobuf's lite runtime. The full one registers
# each .proto file by name with the process, and aborts a program that brings the same file itself.
set(proto_root "${PROJECT_SOURCE_DIR}/proto")
set(protos membroker/v1/broker.proto membroker/v1/events.proto membroker/v1/shared.proto
  membroker/v1/usage.proto)
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.cc" OUTPUT_VARIABLE sources)
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.h" OUTPUT_VARIABLE headers)
list(TRANSFORM protos PREPEND "${proto_root}/")
add_custom_command(OUTPUT ${sources} ${headers}
  COMMAND protobuf::protoc "-I${proto_root}" "--cpp_out=lite:${CMAKE_CURRENT_BINARY_DIR}" ${protos}
  DEPENDS ${protos} VERBATIM)

add_library(mb_proto_lite STATIC ${sources} "${proto_root}/convert.cc"
  "${proto_root}/convert_shared.cc")
set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(mb_proto_lite SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(mb_proto_lite PUBLIC mb_common protobuf::libprotobuf)

add_library(mb_connection STATIC
  backlog.cc callbacks.cc channel.cc client_attachment.cc connection.cc daemon_status.cc
  failure_subscription.cc fork.cc interrupt.cc packet_connection.cc reconnecting_channel.cc
  reconnector.cc retry_policy.cc strand.cc)
target_link_libraries(mb_connection PUBLIC mb_proto_lite PRIVATE mb_stream PkgConfig::GRPC)
