# The generated files share the names of their static variables.
set(CMAKE_UNITY_BUILD OFF)

# Generates C++ for `file`, a .proto path below `root`, and appends the sources to the lists
# `messages` and, with GRPC, `services`.
function(generate_proto root file)
  cmake_parse_arguments(PARSE_ARGV 2 arg "GRPC" "" "")
  string(REGEX REPLACE "\\.proto$" "" stem "${CMAKE_CURRENT_BINARY_DIR}/${file}")
  set(outputs "${stem}.pb.cc" "${stem}.pb.h")
  set(messages ${messages} "${stem}.pb.cc" PARENT_SCOPE)
  if(arg_GRPC)
    list(APPEND outputs "${stem}.grpc.pb.cc" "${stem}.grpc.pb.h")
    set(grpc_flags "--grpc_out=${CMAKE_CURRENT_BINARY_DIR}"
                   "--plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN}")
    set(services ${services} "${stem}.grpc.pb.cc" PARENT_SCOPE)
  endif()
  add_custom_command(OUTPUT ${outputs}
    COMMAND protobuf::protoc "-I${root}" "--cpp_out=${CMAKE_CURRENT_BINARY_DIR}" ${grpc_flags}
            "${root}/${file}"
    DEPENDS "${root}/${file}" VERBATIM)
endfunction()

generate_proto("${CMAKE_CURRENT_SOURCE_DIR}" membroker/v1/events.proto)
generate_proto("${CMAKE_CURRENT_SOURCE_DIR}" membroker/v1/usage.proto)
generate_proto("${CMAKE_CURRENT_SOURCE_DIR}" membroker/v1/broker.proto GRPC)
generate_proto("${CMAKE_CURRENT_SOURCE_DIR}" membroker/v1/admin.proto GRPC)
generate_proto("${CMAKE_CURRENT_SOURCE_DIR}" membroker/v1/shared.proto GRPC)

# The messages, without gRPC, and their conversions to and from the types of common/.
add_library(mb_proto STATIC ${messages} convert.cc convert_shared.cc)
target_include_directories(mb_proto SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(mb_proto PUBLIC mb_common protobuf::libprotobuf)

add_library(mb_grpc STATIC ${services})
target_link_libraries(mb_grpc PUBLIC mb_proto PkgConfig::GRPC)

# Reflection can describe the health service only if its descriptor is linked in.
set(messages)
generate_proto("${CMAKE_CURRENT_SOURCE_DIR}" grpc/health/v1/health.proto)
add_library(mb_health_descriptor OBJECT ${messages})
target_link_libraries(mb_health_descriptor PUBLIC mb_proto)

install(DIRECTORY membroker DESTINATION "${CMAKE_INSTALL_DATADIR}/membroker/proto"
  COMPONENT development)
