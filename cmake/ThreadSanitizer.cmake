# Links tests/support/grpc_edges.cc into every program of a build with ThreadSanitizer.

add_library(mb_grpc_edges OBJECT tests/support/grpc_edges.cc)
target_compile_options(mb_grpc_edges PRIVATE -fno-sanitize=all)

function(add_grpc_edges folder)
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type STREQUAL EXECUTABLE)
      target_link_libraries(${target} PRIVATE mb_grpc_edges)
      target_link_options(${target} PRIVATE "LINKER:--export-dynamic-symbol=grpc_*")
    endif()
  endforeach()
  get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    add_grpc_edges("${child}")
  endforeach()
endfunction()

if(MEMBROKER_SANITIZE STREQUAL thread)
  add_grpc_edges("${PROJECT_SOURCE_DIR}")
endif()
